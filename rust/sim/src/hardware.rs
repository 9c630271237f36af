//! The speeds and KV caches of named replicas. docs/load-testing.md says where the figures come from.

use serde::{Deserialize, Serialize};

use crate::config::SimConfig;

/// A model on its accelerators. Weights and KV are BF16 unless the name says otherwise.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Deserialize,
    Serialize,
    strum::IntoStaticStr,
    strum::VariantArray,
    strum::VariantNames,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Hardware {
    /// The figures of [`SimConfig::default`], which stand for no real GPU.
    Generic,
    /// Llama 3.1 8B on one H100.
    H100,
    /// Llama 3.1 8B on one L40S.
    L40s,
    /// Llama 3.1 8B on one L4.
    L4,
    /// Qwen3 32B on two H100s.
    #[serde(rename = "h100x2-32b")]
    #[strum(serialize = "h100x2-32b")]
    TwoH100,
    /// Llama 3.1 70B on four H100s.
    #[serde(rename = "h100x4-70b")]
    #[strum(serialize = "h100x4-70b")]
    FourH100,
    /// The same, with FP8 weights and KV.
    #[serde(rename = "h100x4-70b-fp8")]
    #[strum(serialize = "h100x4-70b-fp8")]
    FourH100Fp8,
    /// A small model on a few CPU cores, where a decoded token costs as much compute as a prefilled one.
    Cpu,
}

impl Hardware {
    /// `replica` with this hardware's step times and KV cache.
    pub fn apply_to(self, replica: SimConfig) -> SimConfig {
        let generic = SimConfig::default();
        let (step_ms, prefill_us, context_us, sequence_us, kv_tokens) = match self {
            Self::Generic => (
                generic.step_ms,
                generic.prefill_us,
                generic.context_us,
                generic.sequence_us,
                generic.kv_tokens,
            ),
            Self::H100 => (6.3, 25.0, 0.042, 13.0, 456_000),
            Self::L40s => (21.7, 87.0, 0.19, 48.0, 200_000),
            Self::L4 => (62.0, 260.0, 0.55, 140.0, 32_000),
            Self::TwoH100 => (13.7, 59.0, 0.043, 34.0, 322_000),
            Self::FourH100 => (15.4, 71.0, 0.027, 36.0, 485_000),
            Self::FourH100Fp8 => (11.1, 49.0, 0.015, 35.0, 1_390_000),
            Self::Cpu => (100.0, 4000.0, 5.0, 4000.0, 8192),
        };
        SimConfig { step_ms, prefill_us, context_us, sequence_us, kv_tokens, ..replica }
    }
}
