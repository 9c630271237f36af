"""What the engines log, across their releases. Each pattern starts with plain text, which `logscan` needs."""

from enum import Enum, auto

from kvgate._doctor.findings import Cause


class Step(Enum):
    """How far start-up has come."""

    LOADING = "loading the weights"
    LOADED = "sizing the KV pool"
    POOLED = "warming up"
    CAPTURING = "capturing CUDA graphs"
    CAPTURED = "finishing its warm-up"
    READY = "serving"


class Place(Enum):
    """Where a traceback says that the engine was. Outer functions are shared, so the first listed wins."""

    GRAPH_PROFILE = auto()
    PROFILE = auto()
    CAPTURE = auto()
    SAMPLER = auto()
    POOL = auto()
    WEIGHTS = auto()
    SERVING = auto()
    WARM_UP = auto()
    DECODE = auto()
    FORWARD = auto()


_FUNCTIONS = {
    Place.GRAPH_PROFILE: "profile_cudagraph_memory",
    Place.PROFILE: "profile_run determine_available_memory determine_num_available_blocks "
    "profile_num_available_blocks",
    Place.CAPTURE: "capture capture_model _capture_cudagraphs capture_begin capture_end "
    "capture_one_batch_size capture_one_shape capture_cuda_graphs capture_decode_graph capture_prefill_graph "
    "init_cuda_graphs init_device_graphs init_piecewise_cuda_graphs init_cuda_graph_state",
    Place.SAMPLER: "_dummy_sampler_run _dummy_pooler_run dummy_pooler_run",
    Place.POOL: "initialize_kv_cache initialize_kv_cache_tensors _allocate_kv_cache "
    "_allocate_kv_cache_tensors _init_cache_engine init_cache_engine allocate_gpu_cache init_memory_pool "
    "init_memory_pools alloc_memory_pool _create_buffers",
    Place.WEIGHTS: "load_model load_weights create_weights process_weights_after_loading initialize_model "
    "_initialize_model",
    Place.SERVING: "run_busy_loop _process_engine_step run_engine_loop engine_step step_async _run_engine "
    "event_loop_normal event_loop_overlap run_batch forward_thread_func exposed_step",
    Place.WARM_UP: "compile_or_warm_up_model _warm_up_model kernel_warmup warmup_kernels "
    "init_attention_backend init_attention_backends",
    Place.DECODE: "forward_decode sample_tokens sample _sample apply_top_k_top_p",
    Place.FORWARD: "execute_model forward_extend forward_batch_generation",
}
PLACES = {function: place for place, names in _FUNCTIONS.items() for function in names.split()}
FRAME = r"line \d+,? in (\w+)"
#: Messages that give the place, for a log whose traceback was cut. None of them means that memory ran out:
#: SGLang advises a lower fraction for any failure in capture.
PLACE_MESSAGES = {
    r"Capture [\w ]{0,30}graph failed": Place.CAPTURE,
    r"when warming up (?:sampler|pooler)": Place.SAMPLER,
    r"Failed to load model - not enough": Place.WEIGHTS,
    r"Dumping input data": Place.SERVING,
    r"EngineCore encountered a fatal error": Place.SERVING,
}

STEPS = {
    r"Starting to load model": Step.LOADING,
    r"Load weight begin": Step.LOADING,
    r"Loading safetensors checkpoint shards": Step.LOADING,
    r"Model loading took": Step.LOADED,
    r"Loading model weights took": Step.LOADED,
    r"Load weight end": Step.LOADED,
    r"KV cache size: ": Step.POOLED,
    r"# (?:GPU|cuda|CUDA|rocm) blocks: [1-9]": Step.POOLED,
    r"KV Cache is allocated": Step.POOLED,
    r"Memory pool end": Step.POOLED,
    r"Capturing (?:CUDA graph|cudagraphs|batches|the model for CUDA)": Step.CAPTURING,
    r"Capture [\w ]{0,30}graph begin": Step.CAPTURING,
    r"Graph capturing finished": Step.CAPTURED,
    r"Capture [\w ]{0,30}graph end": Step.CAPTURED,
    r"Application startup complete": Step.READY,
    r"The server is fired up": Step.READY,
    r"Avg generation throughput": Step.READY,
    r"Prefill batch": Step.READY,
    r"Decode batch": Step.READY,
    r"HTTP/1\.1\\?\" 400": Step.READY,
    r"new slot, n_ctx": Step.READY,
}

#: Lines that list settings. The first four are logged once by each launch.
LAUNCHES = (
    r"non-default args: ",
    r"args: Namespace\(",
    r"server_args=",
    r"Initializing an? (?:V\d )?LLM engine",
)
SETTINGS = (r"max_total_num_tokens=\d+, ", r"Chunked prefill is enabled with", r"Current value: mem_fraction")

#: A group is a figure of `Run.figures`, in GiB unless it counts tokens.
_GIB = r"-?\d{1,6}(?:\.\d+)?"
_COUNT = r"\d[\d,]{0,14}"
FIGURES = (
    rf"KV cache size: (?P<kv_tokens>{_COUNT}) tokens",
    rf"max_total_num_tokens=(?P<kv_tokens>{_COUNT})",
    rf"KV pool holds (?P<kv_tokens>{_COUNT}) tokens, fewer than --context-length (?P<context>{_COUNT})",
    rf"Maximum concurrency for (?P<context>{_COUNT}) tokens per request: (?P<max_concurrency>{_GIB})x",
    rf"Using max model len (?P<context>{_COUNT})",
    rf"new slot, n_ctx = (?P<context>{_COUNT})",
    rf"with num_gpu_blocks_override=(?P<num_gpu_blocks_override>{_COUNT})",
    rf"Model loading took (?P<weights_gib>{_GIB}) ?Gi?B",
    rf"Loading model weights took (?P<weights_gib>{_GIB}) ?Gi?B",
    rf"Available KV cache memory: (?P<kv_gib>{_GIB}) ?GiB",
    rf"reserved for KV Cache is (?P<kv_gib>{_GIB}) ?GiB",
    rf"kv_cache_size=(?P<kv_gib>{_GIB})GiB",
    rf"total_gpu_memory(?: \(|=)(?P<total_gib>{_GIB})GiB",
    rf"gpu_memory_utilization \((?P<gpu_memory_utilization>{_GIB})\)",
    rf"Load weight begin\. avail mem=(?P<free_before_gib>{_GIB}) GB",
    rf"Load weight end\..{{0,300}}?avail mem=(?P<free_after_gib>{_GIB}) GB",
)

#: Failures that name their own cause.
FAILURES = {
    r"No available memory for the cache blocks": Cause.NO_POOL,
    r"Cannot auto-fit max_model_len": Cause.NO_POOL,
    r"Not enough memory\. Please try to increase": Cause.NO_POOL,
    r"Loaded weights leave no GPU memory": Cause.NO_POOL,
    r"Not enough GPU memory for hybrid": Cause.NO_POOL,
    r"state cache is too small to serve": Cause.NO_POOL,
    r"Memory pool size is too small": Cause.NO_POOL,
    r"To serve at least one request with the model": Cause.CONTEXT,
    r"The model.{1,6}s max seq len \(\d+\) is larger": Cause.CONTEXT,
    # These sound like memory for activations, but it is the pool that has no slot left.
    r"Prefill out of memory": Cause.POOL_FULL,
    r"Decode out of memory\. Try": Cause.POOL_FULL,
    r"Out of memory\. Try to lower your batch size": Cause.POOL_FULL,
    r"alloc_req_slots runs out of memory": Cause.POOL_FULL,
    r"max_num_seqs \(\d+\) exceeds available Mamba cache": Cause.POOL_FULL,
    r"Aborted due to the lack of CPU swap space": Cause.POOL_FULL,
    # A healthy start logs "Free memory on device" too, but goes on differently.
    r"Free memory on device .{0,80}on startup is less than": Cause.POOL_TOO_LARGE,
    r"Available memory on node .{0,80}is less than": Cause.POOL_TOO_LARGE,
    r"The memory capacity is unbalanced": Cause.GPU_SHARED,
    r"Error in memory profiling": Cause.GPU_SHARED,
    r"DefaultCPUAllocator: (?:can.{1,6}t allocate|not enough) memory": Cause.HOST,
    r"Not enough host memory": Cause.HOST,
    r"Errno 12\] Cannot allocate memory": Cause.HOST,
    r"unable to mmap .{0,300}Cannot allocate memory": Cause.HOST,
    r"std::bad_alloc": Cause.HOST,
    r"OOMKilled(?!.{0,4}false)": Cause.HOST,
    r"Out of memory: Killed process": Cause.HOST,
    r"out of memory: Killed process": Cause.HOST,
    r"due to the node running low on memory": Cause.HOST,
    # The GPU's allocator failed. What it failed at is for the traceback to say.
    r"CUDA out of memory": Cause.UNPLACED,
    r"HIP out of memory": Cause.UNPLACED,
    r"XPU out of memory": Cause.UNPLACED,
    r"NPU out of memory": Cause.UNPLACED,
    r"CUDA [Ee]rror: out of memory": Cause.UNPLACED,
    r"HIP error: out of memory": Cause.UNPLACED,
    r"Triton Error \[\w+\]: +(?:Code: \d+, Mess+age: )?out of memory": Cause.UNPLACED,
    r"Cuda failure.{0,100}out of memory": Cause.UNPLACED,
    r"cudaMalloc failed: out of memory": Cause.UNPLACED,
    r"cudaErrorMemoryAllocation": Cause.UNPLACED,
    r"CUDA_ERROR_OUT_OF_MEMORY": Cause.UNPLACED,
    r"CUBLAS_STATUS_ALLOC_FAILED": Cause.UNPLACED,
    r"OutOfMemoryError: Allocation on device": Cause.UNPLACED,
    r"Failed to load model - not enough GPU memory": Cause.UNPLACED,
}

#: The engine lives on, but has thrown away a request's KV to make room.
PREEMPTIONS = (
    r"KV cache pool is full\. Retract requests",
    r"Decode out of memory happened",
    r"decode out of memory happened",
    r"is preempted (?:by|in) PreemptionMode",
    r"Preemptions: [1-9]",
)
#: The same, but the request is lost.
ABORTS = (r"Out of memory even after retracting", r"Context size has been exceeded")
#: Requests wait while the pool is over 95% full. Some vLLM releases log no other sign.
SATURATIONS = (
    r"reqs, (?:Waiting|Pending): [1-9]\d* reqs, .{0,60}?KV cache usage: (?:9[5-9]|100)\.",
    r"token usage: (?:0\.9[5-9]|1\.00).{0,200}?#queue-req: [1-9]",
)
CACHE_USE = (
    r"Prefix cache hit rate: (?:GPU: )?(?P<percent>\d{1,3}\.\d+)%",
    r"#new-token: (?P<new>\d{1,12}), #cached-token: (?P<cached>\d{1,12})",
)

EXCEPTIONS = (
    r"Error: \S",
    r"Exception: \S",
    r"Error(?=\r?\n)",
    r"OutOfResources: ",
    r"error: (?:unrec|argum)",
)
#: Signs that the engine itself is gone. An exception alone may belong to one bad request.
DEATHS = (
    r"EngineCore (?:encountered a fatal error|failed to start|hit an exception)",
    r"EngineDeadError",
    r"Engine (?:background task failed|core initialization failed|process failed to start)",
    r"WorkerProc (?:failed to start|hit an exception)",
    r"died unexpectedly",
    r"died, exit code",
    r"Scheduler hit an exception",
    r"TpModelWorkerClient hit an exception",
    r"scheduler is dead",
    r"Received sigquit",
    r"SIGQUIT received",
    r"Watchdog (?:timeout|caught collective)",
    r"watchdog timeout",
    r"Segmentation fault",
    r"Fatal Python error",
)
#: An operator stopped it. Its processes then report each other's deaths.
STOPS = (r"KeyboardInterrupt", r"SIGTERM received", r"INFO: +Shutting down")
KILLS = (
    r"Killed(?=\s{2}|\s?\n|\s?$)",
    r"exit code:? (?:-9|137)\b",
    r"Exit code: (?:-9|137)\b",
    r"exited with code 137",
)

#: From the engine whose marks count most, since SGLang has used vLLM as a library.
ENGINES = {
    "sglang": (
        r"sglang[/.](?:srt|launch_server)",
        r"server_args=",
        r"avail mem=",
        r"mem[-_]fraction[-_]static",
        r"#running-req",
        r"#retracted_reqs",
        r"max_total_num_tokens=",
        r"Try to lower your batch size",
        r"Scheduler hit an exception",
    ),
    "vllm": (
        r"vllm[/.]\w",
        r"vLLM",
        r"EngineCore",
        r"APIServer",
        r"LLM engine",
        r"gpu_memory_utilization",
        r"GPU memory utilization",
        r"KV cache (?:size|usage|memory)",
        r"max seq len",
        r"Model loading took",
        r"PreemptionMode",
    ),
    "llama-server": (r"llama_context: ", r"new slot, n_ctx", r"ggml_"),
}
