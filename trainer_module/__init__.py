"""The machine learning code: preprocessing, models, schedules, training and export, without orchestration."""

import os
import platform

# TensorFlow 2.21 enables oneDNN only on recent Intel processors, but it also doubles training speed on AMD's.
# TensorFlow reads this variable on import, so it is set here, before any module of this package can import it.
if platform.machine() == "x86_64":
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
