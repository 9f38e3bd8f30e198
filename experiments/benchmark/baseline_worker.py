"""Times workloads on request in the baselines' environment, where this project is not importable.

Each input line is JSON [workload, argument, ...]. The response is the seconds that one run took, or NaN if powerboxes
panics, as it does on some boxes.
"""

import functools
import importlib
import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

TILE_SIZE = 1024
Workload = Callable[[], object]


@functools.cache
def _create_checkpoint() -> Path:
    """Saves yolo26n-obb for two classes, with random weights, on which its forward time does not depend."""
    from ultralytics import YOLO
    from ultralytics.nn.tasks import OBBModel

    yolo = YOLO("yolo26n-obb.yaml")
    yolo.model = OBBModel("yolo26n-obb.yaml", nc=2, verbose=False)
    yolo.model.args = {"task": "obb"}
    yolo.model.task = "obb"
    yolo.save("peer.pt")
    return Path("peer.pt")


def _export_onnx() -> str:
    if Path("peer.onnx").exists():
        return "peer.onnx"
    from ultralytics import YOLO

    return str(YOLO(_create_checkpoint()).export(format="onnx", imgsz=TILE_SIZE, simplify=False, device="cpu"))


def _import_openvino() -> Any:
    """Imports OpenVINO without the modules that send telemetry, which NNCF then does without too."""
    for name in ("openvino.tools.ovc", "openvino_telemetry"):
        sys.modules[name] = None  # type: ignore[assignment]
    return importlib.import_module("openvino")


def _quantize_model(tile: Any) -> str:
    """Returns the path of the whole network in int8, calibrated on `tile`. Accuracy options do not affect its speed."""
    if not Path("peer_int8.xml").exists():
        openvino = _import_openvino()
        import nncf

        model = openvino.Core().read_model(_export_onnx())
        options = nncf.AdvancedQuantizationParameters(disable_bias_correction=True)
        quantized = nncf.quantize(model, nncf.Dataset([tile]), subset_size=1, advanced_parameters=options)
        openvino.save_model(quantized, "peer_int8.xml", compress_to_fp16=False)
    return "peer_int8.xml"


def _load_openvino(model_path: str, *, is_parallel: bool) -> Callable[[Any, int], object]:
    openvino = _import_openvino()
    hint = {"PERFORMANCE_HINT": "THROUGHPUT" if is_parallel else "LATENCY"}
    queue = openvino.AsyncInferQueue(openvino.Core().compile_model(model_path, "CPU", hint))

    def run(tile: Any, count: int) -> None:
        for _ in range(count):
            if is_parallel:
                queue.start_async([tile], share_inputs=True)
            else:
                queue[0].infer([tile], share_inputs=True, share_outputs=True)
        queue.wait_all()

    return run


def _load_tile(path: str) -> Any:
    return np.ascontiguousarray(np.load(path).transpose(2, 0, 1)[None] / 255, np.float32)


@functools.cache
def _load_runtime(name: str, tile_path: str) -> Callable[[Any, int], object]:
    """Returns a function that runs the network a number of times on a tile."""
    thread_count = int(os.environ["PEER_THREADS"])
    if name == "PyTorch":
        import torch
        from ultralytics import YOLO

        torch.set_flush_denormal(True)  # Random weights give tiny values, which would slow the baseline unfairly.
        model = YOLO(_create_checkpoint()).model.float().eval().fuse(verbose=False)

        def run(tile: Any, count: int) -> None:
            torch.set_num_threads(thread_count)
            with torch.inference_mode():
                for _ in range(count):
                    model(torch.from_numpy(tile))

        return run
    if name == "ONNX Runtime":
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = thread_count
        options.add_session_config_entry("session.set_denormal_as_zero", "1")
        options.add_session_config_entry("session.force_spinning_stop", "1")  # Or it slows the next workload.
        session = onnxruntime.InferenceSession(_export_onnx(), options, ["CPUExecutionProvider"])
        return lambda tile, count: [session.run(None, {"images": tile}) is None for _ in range(count)]
    model_path = _quantize_model(_load_tile(tile_path)) if "int8" in name else _export_onnx()
    return _load_openvino(model_path, is_parallel="parallel" in name)


def prepare_forward(runtime: str, path: str, count: int) -> Workload:
    """Returns `count` forward passes in `runtime` on the tile at `path`, which is converted beforehand."""
    return functools.partial(_load_runtime(runtime, path), _load_tile(path), count)


def prepare_device_forward(path: str, device: str, batch_size: int) -> Workload:
    """Returns the upload to `device` and the forward pass of the uint8 tiles at `path`, `batch_size` at a time."""
    import torch
    from ultralytics import YOLO

    dtype = torch.float32 if device == "cpu" else torch.float16
    model = YOLO(_create_checkpoint()).model.float().eval().fuse(verbose=False)
    model = model.to(device, dtype, memory_format=torch.channels_last)
    tiles = torch.from_numpy(np.load(path))

    def run() -> None:
        with torch.inference_mode():
            for batch in tiles.split(batch_size):
                model(batch.to(device).permute(0, 3, 1, 2).to(dtype) / 255)
        torch.get_device_module(device).synchronize()

    return run


def prepare_device_nms(path: str, device: str, threshold: float) -> Workload:
    """Returns the approximate rotated NMS of Ultralytics on `device`, at `threshold`, of the rows at `path`."""
    import torch
    from ultralytics.utils.metrics import batch_probiou
    from ultralytics.utils.nms import TorchNMS

    rows = torch.from_numpy(np.load(path)).to(device, torch.float32)

    def run() -> None:
        TorchNMS.fast_nms(rows[:, :5], rows[:, 5], threshold, iou_func=batch_probiou)
        torch.get_device_module(device).synchronize()

    return run


def prepare_train_steps(images_path: str, labels_path: str, device: str, step_count: int) -> Workload:
    """Returns `step_count` AdamW steps on one batch that stays on `device`.

    `images_path` holds its uint8 images, and `labels_path` rows of an image index and a box in pixels.
    """
    import torch
    from ultralytics.cfg import get_cfg
    from ultralytics.nn.tasks import OBBModel

    model = OBBModel("yolo26n-obb.yaml", nc=2, verbose=False).to(device).train()
    model.args = get_cfg()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    images = torch.from_numpy(np.load(images_path)).to(device)
    labels = torch.from_numpy(np.load(labels_path)).to(device, torch.float32)
    labels[:, 1:5] /= images.shape[1]
    targets = {"batch_idx": labels[:, 0], "cls": torch.zeros_like(labels[:, :1]), "bboxes": labels[:, 1:]}

    def run() -> None:
        for _ in range(step_count):
            with torch.autocast(device, torch.bfloat16, enabled=device != "cpu"):
                losses, _ = model({"img": images.permute(0, 3, 1, 2) / 255, **targets})
            optimizer.zero_grad()
            losses.sum().backward()
            optimizer.step()
        torch.get_device_module(device).synchronize()

    return run


def prepare_training(data: str, size: int, minutes: float) -> Workload:
    """Returns training from random weights on the dataset `data` at image `size`, for `minutes` of CPU time.

    The settings are the defaults of Ultralytics, except for the rotations and flips that aerial images allow, and for
    what suits a short run: an update after every batch, one warm-up epoch, and AdamW, which it selects for runs of few
    epochs. Its other optimizer multiplies in bfloat16, which is very slow on a CPU that lacks it.
    """
    import torch
    from ultralytics import YOLO

    def count_cpu_time(trainer: Any) -> None:
        trainer.train_time_start = time.time() - (time.process_time() - start_time)

    model = YOLO("yolo26n-obb.yaml")
    start_time = time.process_time()
    model.add_callback("on_train_start", lambda _: torch.set_num_threads(int(os.environ["PEER_THREADS"])))
    for event in ("on_train_batch_start", "on_train_epoch_end"):
        model.add_callback(event, count_cpu_time)
    schedule_options = {
        "time": minutes / 60,
        "device": "cpu",
        "amp": False,
        "cache": "ram",
        "val": False,
        "plots": False,
    }
    schedule_options |= {"nbs": 16, "warmup_epochs": 1}
    schedule_options |= {"optimizer": "AdamW", "lr0": 0.01 / 6, "momentum": 0.9, "warmup_bias_lr": 0}
    data_options = {"data": data, "imgsz": size, "degrees": 180, "flipud": 0.5, "scale": 0.25}
    return lambda: model.train(
        **schedule_options, **data_options, pretrained=False, project=str(Path.cwd()), name="run"
    )


def prepare_prediction(image: str, output: str) -> Workload:
    """Returns detection on the array at `image`, which is padded so that it is not resized.

    It writes rows of x, y, length, width, angle, score and class to `output`.
    """
    from ultralytics import YOLO

    model = YOLO("run/weights/last.pt")

    def run() -> None:
        rgb = np.load(image)
        bgr = np.pad(rgb[..., ::-1], [(0, -size % 32) for size in rgb.shape[:2]] + [(0, 0)], constant_values=114)
        (result,) = model.predict(bgr, imgsz=list(bgr.shape[:2]), conf=0.01, max_det=3000, device="cpu", verbose=False)
        Path(output).write_text(json.dumps(result.obb.data.tolist()))

    return run


def _load_boxes_in_degrees(path: str) -> Any:
    rows = np.load(path)
    rows[:, 4] = np.degrees(rows[:, 4])
    return rows


def prepare_nms(path: str, threshold: float) -> Workload:
    """Returns NMS by powerboxes at the IoU `threshold`, on the boxes and scores at `path`."""
    import powerboxes

    rows = _load_boxes_in_degrees(path)
    boxes = rows[:, :5].copy()
    scores = rows[:, 5].copy()
    return lambda: powerboxes.rtree_rotated_nms(boxes, scores, threshold, 0.0)


def prepare_iou(function: str, first: str, second: str) -> Workload:
    """Returns a call of the powerboxes `function` on the boxes at the paths `first` and `second`."""
    import powerboxes

    a = _load_boxes_in_degrees(first)
    b = _load_boxes_in_degrees(second)
    return lambda: getattr(powerboxes, function)(a, b)


def serve_requests() -> None:
    """Responds to each request on standard input."""
    responses = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # The baselines print to standard output.
    factories: dict[str, Any] = {
        "checkpoint": lambda: _create_checkpoint,
        "forward": prepare_forward,
        "nms": prepare_nms,
        "iou": prepare_iou,
        "train": prepare_training,
        "predict": prepare_prediction,
        "device_forward": prepare_device_forward,
        "device_nms": prepare_device_nms,
        "train_steps": prepare_train_steps,
    }
    prepare = functools.lru_cache(4)(lambda name, *arguments: factories[name](*arguments))
    for line in sys.stdin:
        workload = prepare(*json.loads(line))
        start_time = time.perf_counter()
        try:
            workload()
            print(time.perf_counter() - start_time, file=responses)
        except BaseException as error:
            if type(error).__name__ != "PanicException":
                raise
            print("nan", file=responses)


if __name__ == "__main__":
    serve_requests()
