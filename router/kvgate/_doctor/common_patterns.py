"""Log messages that no engine owns: those of Python, PyTorch, CUDA, uvicorn, Linux and containers."""

from kvgate._doctor.engines.registry import ENGINES
from kvgate._doctor.findings import Cause
from kvgate._doctor.log_patterns import LogPatterns, Place, Step

#: A frame of a Python traceback. The group is the function's name.
TRACEBACK_FRAME = r"line \d+,? in (\w+)"

_COMMON = LogPatterns(
    steps={
        r"Loading safetensors checkpoint shards": Step.LOADING,
        r"Application startup complete": Step.READY,
        # An excerpt may show only a refused request, which still proves that the engine was serving.
        r"HTTP/1\.1\\?\" 400": Step.READY,
    },
    # PyTorch's functions, and those that have the same name in several engines.
    functions={
        Place.CAPTURE: "capture capture_begin capture_end",
        Place.WEIGHTS: "load_model load_weights create_weights process_weights_after_loading "
        "initialize_model _initialize_model",
        Place.WARM_UP: "kernel_warmup",
        Place.DECODE: "sample",
    },
    failures={
        r"DefaultCPUAllocator: (?:can.{1,6}t allocate|not enough) memory": Cause.HOST,
        r"Errno 12\] Cannot allocate memory": Cause.HOST,
        r"unable to mmap .{0,300}Cannot allocate memory": Cause.HOST,
        r"std::bad_alloc": Cause.HOST,
        r"OOMKilled(?!.{0,4}false)": Cause.HOST,
        r"Out of memory: Killed process": Cause.HOST,
        r"out of memory: Killed process": Cause.HOST,
        r"due to the node running low on memory": Cause.HOST,
        # The GPU's allocator failed. Only the traceback can say what the memory was for.
        r"CUDA out of memory": Cause.GPU_ALLOCATION,
        r"HIP out of memory": Cause.GPU_ALLOCATION,
        r"XPU out of memory": Cause.GPU_ALLOCATION,
        r"NPU out of memory": Cause.GPU_ALLOCATION,
        r"CUDA [Ee]rror: out of memory": Cause.GPU_ALLOCATION,
        r"HIP error: out of memory": Cause.GPU_ALLOCATION,
        r"Triton Error \[\w+\]: +(?:Code: \d+, Mess+age: )?out of memory": Cause.GPU_ALLOCATION,
        r"Cuda failure.{0,100}out of memory": Cause.GPU_ALLOCATION,
        r"cudaMalloc failed: out of memory": Cause.GPU_ALLOCATION,
        r"cudaErrorMemoryAllocation": Cause.GPU_ALLOCATION,
        r"CUDA_ERROR_OUT_OF_MEMORY": Cause.GPU_ALLOCATION,
        r"CUBLAS_STATUS_ALLOC_FAILED": Cause.GPU_ALLOCATION,
        r"OutOfMemoryError: Allocation on device": Cause.GPU_ALLOCATION,
    },
    exceptions=(
        r"Error: \S",
        r"Exception: \S",
        r"Error(?=\r?\n)",
        r"OutOfResources: ",
        r"error: (?:unrec|argum)",
    ),
    secondary_errors=(
        r"CancelledError",
        r"cancelled",
        r"EOFError",
        r"Connection (?:closed|reset)",
        r"BrokenPipe",
    ),
    deaths=(r"Watchdog caught collective", r"Segmentation fault", r"Fatal Python error"),
    stops=(r"KeyboardInterrupt", r"INFO: +Shutting down"),
    kills=(
        r"Killed(?=\s{2}|\s?\n|\s?$)",
        r"exit code:? (?:-9|137)\b",
        r"Exit code: (?:-9|137)\b",
        r"exited with code 137",
    ),
)

#: Each engine's patterns, and the common ones.
ALL_PATTERNS = (*(engine.log for engine in ENGINES), _COMMON)
