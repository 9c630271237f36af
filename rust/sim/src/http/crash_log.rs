//! What an engine writes to its log when it runs out of GPU memory.

use crate::config::EngineKind::{self, Sglang, Vllm};
use crate::fault::Fault;

/// A traceback through the functions that the engine would be in. As in a real log, the error message is the
/// same for every fault, and only the function names tell them apart.
pub(super) fn crash_log(fault: Fault, engine: EngineKind) -> String {
    let functions: &[&str] = match (engine, fault) {
        (Vllm, Fault::Weights) => &["init_executor", "load_model"],
        (Vllm, Fault::Graphs) => &["compile_or_warm_up_model", "capture_model"],
        (Vllm, Fault::Prefill) => &["run_busy_loop", "execute_model"],
        (Vllm, Fault::Batch) => &["run_busy_loop", "sample_tokens"],
        (Sglang, Fault::Weights) => &["initialize", "load_model"],
        (Sglang, Fault::Graphs) => &["init_cuda_graphs", "capture"],
        (Sglang, Fault::Prefill) => &["run_batch", "forward_extend"],
        (Sglang, Fault::Batch) => &["run_batch", "forward_decode"],
    };
    let file = match engine {
        Vllm => "vllm/v1/worker/gpu_worker.py",
        Sglang => "sglang/srt/model_executor/model_runner.py",
    };
    let mut log = String::from("Traceback (most recent call last):\n");
    log.extend(functions.iter().map(|function| format!("  File \"{file}\", line 1, in {function}\n")));
    log + "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 512.00 MiB."
}
