import pytest

from trainer_module.training.hardware import is_bfloat16_faster


@pytest.mark.parametrize(
    ("gpu_capabilities", "cpu_flags", "has_onednn", "expected"),
    [
        ([], {"amx_bf16"}, True, True),
        ([(8, 0)], set(), False, True),
        ([], {"amx_bf16"}, False, False),
        ([], {"avx2"}, True, False),
        ([(7, 5)], {"amx_bf16"}, True, False),
    ],
)
def test_is_bfloat16_faster_requires_native_support(gpu_capabilities, cpu_flags, has_onednn, expected):
    assert is_bfloat16_faster(gpu_capabilities, cpu_flags, has_onednn) == expected
