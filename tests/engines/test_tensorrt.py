"""The TensorRT runner, tested against fake CUDA and TensorRT libraries that compute on the CPU."""

import ctypes
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from fetaltrack.engines import MAX_INPUT_SIDE
from fetaltrack.engines.runtimes import tensorrt_plan
from fetaltrack.engines.runtimes.onnxruntime_runner import onnxruntime
from fetaltrack.engines.runtimes.registry import HEAD_FILE, REFINEMENT_FILE, create_engine, create_runner
from fetaltrack.engines.runtimes.sparse import SparseEngine
from fetaltrack.engines.runtimes.topk import TOPK_OUTPUT_NAMES
from fetaltrack.tracker.manifest import DEFAULT_MODEL_DIRECTORY

real_trt = pytest.importorskip("tensorrt_rtx")
real_cuda = pytest.importorskip("cuda.bindings.runtime")
SUCCESS = real_cuda.cudaError_t.cudaSuccess
DTYPES = {"tensor(float)": np.float32, "tensor(int64)": np.int64}
HEAD_PATH = DEFAULT_MODEL_DIRECTORY / HEAD_FILE


def make_stub(real_object, **members):
    """Return an object with the given `members`, after checking that `real_object` has each of them."""
    assert [name for name in members if not hasattr(real_object, name)] == []
    return SimpleNamespace(**members)


class FakeDevice:
    """A CUDA device that uses host memory. A graph is the list of operations enqueued during its capture."""

    def __init__(self):
        self.allocations = []
        self.captured_operations = None
        self.graph_launch_count = 0
        self.product_name = b"first GPU"

    def enqueue_operation(self, operation):
        if self.captured_operations is None:
            operation()
        else:
            self.captured_operations.append(operation)
        return (SUCCESS,)

    def allocate_memory(self, byte_count):
        self.allocations.append(np.zeros(byte_count, np.uint8))
        return SUCCESS, self.allocations[-1].ctypes.data

    def copy_memory(self, destination, source, byte_count, direction, stream):
        return self.enqueue_operation(lambda: ctypes.memmove(destination, source, byte_count))

    def get_properties(self, device):
        return SUCCESS, make_stub(real_cuda.cudaDeviceProp, name=self.product_name, major=9, minor=0)

    def begin_capture(self, stream, mode):
        self.captured_operations = []
        return (SUCCESS,)

    def end_capture(self, stream):
        graph, self.captured_operations = self.captured_operations, None
        return SUCCESS, graph

    def launch_graph(self, graph, stream):
        self.graph_launch_count += 1
        for operation in graph:
            operation()
        return (SUCCESS,)

    def make_runtime_module(self):
        enum_names = "cudaError_t", "cudaMemcpyKind", "cudaStreamCaptureMode", "cudaStreamNonBlocking"
        return make_stub(
            real_cuda,
            **{name: getattr(real_cuda, name) for name in enum_names},
            cudaGetDeviceCount=lambda: (SUCCESS, 1),
            cudaGetDevice=lambda: (SUCCESS, 0),
            cudaGetDeviceProperties=self.get_properties,
            cudaGetLastError=lambda: (SUCCESS,),
            cudaMalloc=self.allocate_memory,
            cudaMallocHost=self.allocate_memory,
            cudaMemcpyAsync=self.copy_memory,
            cudaStreamCreateWithFlags=lambda flags: (SUCCESS, 1),
            cudaStreamSynchronize=lambda stream: (SUCCESS,),
            cudaStreamBeginCapture=self.begin_capture,
            cudaStreamEndCapture=self.end_capture,
            cudaGraphInstantiate=lambda graph, flags: (SUCCESS, graph),
            cudaGraphLaunch=self.launch_graph,
            cudaGraphDestroy=lambda graph: (SUCCESS,),
            cudaGraphExecDestroy=lambda graph: (SUCCESS,),
        )


def make_execution_context(device, session):
    """Return a fake TensorRT execution context that runs the ONNX Runtime `session` on the fake `device`."""
    tensors = {tensor.name: tensor for tensor in session.get_inputs() + session.get_outputs()}
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    addresses = {}

    def set_input_shape(name, shape):
        is_keypoint_network = TOPK_OUTPUT_NAMES[0] in shapes
        if is_keypoint_network:
            heatmap_shape, field_shape = ([side // stride for side in shape[2:]] for stride in (2, 4))
            output_shapes = (9, 768), (9, 768), (1, 1, *heatmap_shape), (1, 24, *field_shape)
            shapes[name] = shape
            shapes.update(zip(TOPK_OUTPUT_NAMES, output_shapes, strict=True))
        return max(shape) <= MAX_INPUT_SIDE

    def set_tensor_address(name, address):
        addresses[name] = address
        return True

    def get_tensor_array(name):
        element_type = np.ctypeslib.as_ctypes_type(DTYPES[tensors[name].type])
        return np.ctypeslib.as_array(ctypes.cast(addresses[name], ctypes.POINTER(element_type)), shapes[name])

    def execute_async_v3(stream):
        inputs = {tensor.name: get_tensor_array(tensor.name) for tensor in session.get_inputs()}
        outputs = [get_tensor_array(tensor.name) for tensor in session.get_outputs()]

        def run_session():
            for output, values in zip(outputs, session.run(None, inputs), strict=True):
                output[:] = values

        device.enqueue_operation(run_session)
        return True

    return make_stub(
        real_trt.IExecutionContext,
        set_input_shape=set_input_shape,
        get_tensor_shape=shapes.get,
        set_tensor_address=set_tensor_address,
        execute_async_v3=execute_async_v3,
    )


class FakeGpuStack:
    """A fake device, CUDA runtime and TensorRT, for which a plan is the serialized ONNX model.

    To inject a fault, add a function to `tensorrt_overrides` under the name of the TensorRT method that it replaces.
    """

    def __init__(self):
        self.device = FakeDevice()
        self.cuda = self.device.make_runtime_module()
        self.built_plans = []
        self.tensorrt_overrides = {}

    def build_plan(self, trt, logger, onnx_bytes):
        self.built_plans.append(onnx_bytes)
        return onnx_bytes

    def make_tensorrt_module(self):
        def create_runtime(logger):
            return self._apply_overrides(make_stub(real_trt.Runtime, deserialize_cuda_engine=self._deserialize_engine))

        return make_stub(real_trt, __version__="0", Logger=real_trt.Logger, Runtime=create_runtime)

    def _deserialize_engine(self, plan):
        if plan not in self.built_plans:
            return None
        session = onnxruntime.InferenceSession(plan)
        declared_shape = [side if isinstance(side, int) else -1 for side in session.get_inputs()[0].shape]
        engine = make_stub(
            real_trt.ICudaEngine,
            get_tensor_shape=lambda name: declared_shape,
            create_execution_context=lambda: self._apply_overrides(make_execution_context(self.device, session)),
        )
        return self._apply_overrides(engine)

    def _apply_overrides(self, stub):
        vars(stub).update({name: method for name, method in self.tensorrt_overrides.items() if hasattr(stub, name)})
        return stub


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    gpu = FakeGpuStack()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setitem(sys.modules, "tensorrt", gpu.make_tensorrt_module())
    monkeypatch.setattr(tensorrt_plan, "build_plan", gpu.build_plan)
    monkeypatch.setattr("fetaltrack.engines.runtimes.cuda.runtime", gpu.cuda)
    yield gpu
    sys.modules.pop("fetaltrack.engines.runtimes.tensorrt_runner", None)  # it holds a reference to the fake TensorRT


def assert_matches_onnxruntime(engine, plan, image_shapes):
    session, rng = onnxruntime.InferenceSession(plan), np.random.default_rng(0)
    reference_runner = SimpleNamespace(name="", run=lambda image: session.run(TOPK_OUTPUT_NAMES, {"image": image}))
    for shape in image_shapes:
        image = rng.random(shape, np.float32)
        for actual, expected in zip(engine.infer(image), SparseEngine(reference_runner).infer(image), strict=True):
            np.testing.assert_array_equal(actual, expected)


def test_engine_caches_plan_changes_input_shape_and_launches_graph(gpu):
    create_engine("tensorrt", DEFAULT_MODEL_DIRECTORY)
    engine = create_engine("tensorrt", DEFAULT_MODEL_DIRECTORY)
    assert_matches_onnxruntime(engine, gpu.built_plans[0], [(16, 24, 32)] * 3 + [(32, 16, 16)] * 2)
    assert engine.name == "tensorrt-sm90-f16"
    assert len(gpu.built_plans) == 1
    assert gpu.device.graph_launch_count == 3  # every run except the first at each shape


@pytest.mark.parametrize(
    ("file_name", "input_shape", "other_inputs"),
    [(HEAD_FILE, (1, 1, 32, 32, 32), ()), (REFINEMENT_FILE, (15, 2, 16, 16, 16), [np.arange(15) % 8])],
)
def test_head_and_refinement_networks_match_onnxruntime(gpu, file_name, input_shape, other_inputs):
    runner = create_runner("tensorrt", DEFAULT_MODEL_DIRECTORY / file_name)
    reference = create_runner("onnxruntime-cpu", DEFAULT_MODEL_DIRECTORY / file_name)
    for image in np.random.default_rng(0).random((3, *input_shape), np.float32):
        for actual, expected in zip(runner.run(image, *other_inputs), reference.run(image, *other_inputs), strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-4)
    assert gpu.device.graph_launch_count == 2


def test_plan_is_rebuilt_when_corrupt_and_for_different_gpu(gpu, tmp_path):
    create_runner("tensorrt", HEAD_PATH)
    next(tmp_path.rglob("*.plan")).write_bytes(b"truncated")
    create_runner("tensorrt", HEAD_PATH)
    gpu.device.product_name = b"second GPU"
    create_runner("tensorrt", HEAD_PATH)
    assert len(gpu.built_plans) == 3
    assert len(list(tmp_path.rglob("*.plan"))) == 2


def test_engine_runs_when_caching_and_graph_capture_fail(gpu, tmp_path, caplog):
    (tmp_path / "fetaltrack").write_text("a file at the path of the cache directory")
    gpu.cuda.cudaGraphInstantiate = lambda graph, flags: (real_cuda.cudaError_t.cudaErrorUnknown, None)
    engine = create_engine("tensorrt", DEFAULT_MODEL_DIRECTORY)
    assert_matches_onnxruntime(engine, gpu.built_plans[0], [(16, 16, 16)] * 3)
    assert gpu.device.graph_launch_count == 0
    assert "not cached" in caplog.text


@pytest.mark.parametrize(
    ("function_name", "return_value", "expected_message"),
    [
        ("cudaGetDeviceCount", (SUCCESS, 0), "no CUDA device"),
        ("cudaGetDeviceCount", (real_cuda.cudaError_t.cudaErrorInsufficientDriver, 0), "InsufficientDriver"),
        ("cudaMalloc", (real_cuda.cudaError_t.cudaErrorMemoryAllocation, 0), "MemoryAllocation"),
        ("cudaStreamSynchronize", (real_cuda.cudaError_t.cudaErrorIllegalAddress,), "IllegalAddress"),
        ("deserialize_cuda_engine", None, "cannot load the plan"),
        ("create_execution_context", None, "out of memory"),
        ("set_input_shape", False, "rejected the input shape"),
        ("set_tensor_address", False, "rejected the buffer"),
        ("execute_async_v3", False, "could not run"),
    ],
)
def test_library_failure_raises_descriptive_error(gpu, function_name, return_value, expected_message):
    functions = vars(gpu.cuda) if function_name.startswith("cuda") else gpu.tensorrt_overrides
    functions[function_name] = lambda *arguments: return_value
    with pytest.raises(RuntimeError, match=expected_message):
        create_runner("tensorrt", HEAD_PATH).run(np.ones((1, 1, 32, 32, 32), np.float32))
