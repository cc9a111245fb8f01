"""Classifies images with an exported model, using only its JSON description: python edge_client.py MODEL IMAGE...

It prints the labels as JSON. It runs without visiongate or TensorFlow, as a client on an edge device would.
"""

import json
import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

BATCH_SIZE = 16
PADDING_GRAY = 128


def resize_channel(channel, resize_settings):
    size = (resize_settings["width"], resize_settings["height"])
    if resize_settings["fit"] == "crop":
        return ImageOps.fit(channel, size, Image.Resampling.BILINEAR)
    if resize_settings["fit"] == "pad":
        return ImageOps.pad(channel, size, Image.Resampling.BILINEAR, PADDING_GRAY)
    return channel.resize(size, Image.Resampling.BILINEAR)


def load_pixels(image_file, resize_settings):
    channels = ImageOps.exif_transpose(Image.open(image_file)).convert("RGB").split()
    resized_channels = [resize_channel(channel.convert("F"), resize_settings) for channel in channels]
    return np.dstack(resized_channels).round().astype(np.uint8)


def predict_with_onnx(model_file, batches):
    import onnxruntime

    session = onnxruntime.InferenceSession(model_file)
    for batch in batches:
        yield session.run(None, {"image": batch})[0]


def predict_with_litert(model_file, batches):
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(model_file, num_threads=2)
    input_index = interpreter.get_input_details()[0]["index"]
    for batch in batches:
        interpreter.resize_tensor_input(input_index, batch.shape)
        interpreter.allocate_tensors()
        interpreter.set_tensor(input_index, batch)
        interpreter.invoke()
        yield interpreter.get_tensor(interpreter.get_output_details()[0]["index"])


def classify_images(model_file, image_files):
    description = json.loads(Path(f"{model_file}.json").read_bytes())
    images = np.stack([load_pixels(image_file, description["resize"]) for image_file in image_files])
    batches = [images[start : start + BATCH_SIZE] for start in range(0, len(images), BATCH_SIZE)]
    predict_batches = predict_with_onnx if model_file.endswith("onnx") else predict_with_litert
    probabilities = np.concatenate(list(predict_batches(model_file, batches)))
    if "costs" in description["label"]:
        class_indices = (probabilities @ description["label"]["costs"]).argmin(1)
    else:
        class_indices = probabilities.argmax(1)
    return [description["classes"][index] for index in class_indices]


if __name__ == "__main__":
    sys.modules["tensorflow"] = None  # Makes any import of it fail.
    print(json.dumps(classify_images(sys.argv[1], sys.argv[2:])))
