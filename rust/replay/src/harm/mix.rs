//! A mix of the built-in workloads, with lengths that fit a fleet.

use std::fmt;
use std::time::Duration;

use kvgate_sim::SimConfig;

use super::dice::Dice;
use crate::config::Workload;
use crate::workload::{Client, Generator, Request, Sizes};

/// A workload that a mix can have, and its lengths in tokens before they are scaled.
#[derive(Clone, Copy)]
struct Ingredient {
    workload: Workload,
    longest_prompt: f64,
    max_tokens: u32,
    /// Shortens outputs that would otherwise take a run's whole budget of CPU.
    output_scale: f64,
}

const fn ingredient(workload: Workload, longest_prompt: f64, max_tokens: u32) -> Ingredient {
    Ingredient { workload, longest_prompt, max_tokens, output_scale: 1.0 }
}

const INGREDIENTS: [Ingredient; 10] = [
    ingredient(Workload::Documents, 4300.0, 512),
    ingredient(Workload::Agents, 8000.0, 1024),
    ingredient(Workload::Pools, 3000.0, 1024),
    ingredient(Workload::Batch, 600.0, 1024),
    ingredient(Workload::Embeddings, 500.0, 1),
    ingredient(Workload::Unique, 4000.0, 2048),
    ingredient(Workload::Lora, 860.0, 512),
    ingredient(Workload::ReasoningShort, 1500.0, 32_768),
    ingredient(Workload::LongAgents, 150_000.0, 8192),
    Ingredient { output_scale: 0.15, ..ingredient(Workload::Reasoning, 1500.0, 32_768) },
];
const WORKLOADS_IN_A_MIX: [usize; 5] = [1, 1, 2, 2, 3];
const LENGTH_SCALES: [f64; 4] = [0.25, 0.5, 1.0, 1.0];
/// Of the smallest context in the fleet. Together they leave a margin, since SGLang refuses a request whose
/// prompt and output limit exceed the context.
const MAX_PROMPT_FRACTION: f64 = 0.55;
const MAX_OUTPUT_FRACTION: f64 = 0.35;
/// The requests from which a mix's mean lengths are estimated.
const SAMPLE_REQUESTS: u32 = 48;

#[derive(Clone, Copy, Debug)]
struct Part {
    workload: Workload,
    /// Of the mix's requests.
    fraction: f64,
    sizes: Sizes,
    longest_prompt: f64,
    seed: u64,
}

/// Up to three workloads, whose requests arrive interleaved.
#[derive(Clone, Debug)]
pub(super) struct Mix {
    parts: Vec<Part>,
    seed: u64,
}

/// The mean lengths of a mix's requests, in tokens.
#[derive(Clone, Copy, Debug)]
pub(super) struct MeanLengths {
    pub prompt: f64,
    pub output: f64,
}

impl Mix {
    /// `context` is the smallest in the fleet, in tokens.
    pub fn draw(dice: &mut Dice, context: u32) -> Self {
        let mut unused = INGREDIENTS.to_vec();
        let mut parts = Vec::new();
        for _ in 0..dice.one_of(&WORKLOADS_IN_A_MIX) {
            let chosen = unused.swap_remove(dice.below(unused.len()));
            let fitting_scale = MAX_PROMPT_FRACTION * f64::from(context) / chosen.longest_prompt;
            let sizes = Sizes {
                prompt_scale: dice.one_of(&LENGTH_SCALES) * fitting_scale.min(1.0),
                output_scale: dice.one_of(&LENGTH_SCALES) * chosen.output_scale,
                max_tokens: chosen.max_tokens.min((MAX_OUTPUT_FRACTION * f64::from(context)) as u32),
            };
            parts.push(Part {
                workload: chosen.workload,
                fraction: dice.log_uniform(0.1..1.0),
                sizes,
                longest_prompt: chosen.longest_prompt * sizes.prompt_scale,
                seed: dice.seed(),
            });
        }
        let total: f64 = parts.iter().map(|part| part.fraction).sum();
        parts.iter_mut().for_each(|part| part.fraction /= total);
        Self { parts, seed: dice.seed() }
    }

    /// The same workloads and shared prefixes, with outputs `factor` times as long.
    pub fn with_outputs_scaled(&self, factor: f64) -> Self {
        let mut mix = self.clone();
        mix.parts.iter_mut().for_each(|part| part.sizes.output_scale *= factor);
        mix
    }

    pub fn has(&self, workload: Workload) -> bool {
        self.parts.iter().any(|part| part.workload == workload)
    }

    /// In tokens, roughly.
    pub fn longest_prompt(&self) -> f64 {
        self.parts.iter().map(|part| part.longest_prompt).fold(0.0, f64::max)
    }

    /// The same requests each time. `replica` is the one whose adapters they name.
    pub fn requests(&self, replica: &SimConfig) -> MixedRequests {
        let generator = |part: &Part| {
            let generator = Generator::built_in(part.workload, part.seed, part.sizes, replica.adapters.len());
            (part.fraction, generator.expect("every ingredient is built in"))
        };
        MixedRequests { dice: Dice::new(self.seed), generators: self.parts.iter().map(generator).collect() }
    }

    pub fn mean_lengths(&self, replica: &SimConfig) -> MeanLengths {
        let mut mean = MeanLengths { prompt: 0.0, output: 0.0 };
        let mut tokens = Vec::new();
        for (fraction, mut generator) in self.requests(replica).generators {
            let weight = fraction / f64::from(SAMPLE_REQUESTS);
            for _ in 0..SAMPLE_REQUESTS {
                let request = generator.request(Duration::ZERO, Client::default());
                let (reply, _) = request.output();
                request.write_tokens(&mut tokens);
                mean.prompt += weight * tokens.len() as f64;
                mean.output += weight * f64::from(reply.length);
            }
        }
        mean
    }
}

impl fmt::Display for Mix {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let describe = |part: &Part| {
            let name: &str = part.workload.into();
            let Sizes { prompt_scale, output_scale, .. } = part.sizes;
            format!("{:.0}% {name} (in x{prompt_scale:.2}, out x{output_scale:.2})", 100.0 * part.fraction)
        };
        out.write_str(&self.parts.iter().map(describe).collect::<Vec<_>>().join(" + "))
    }
}

/// The endless requests of a mix.
pub(super) struct MixedRequests {
    dice: Dice,
    /// Each with its fraction of the requests.
    generators: Vec<(f64, Generator)>,
}

impl MixedRequests {
    pub fn request(&mut self, at: Duration, client: Client) -> Request {
        let mut left = self.dice.uniform(0.0..1.0);
        let chosen = self.generators.iter().position(|(fraction, _)| {
            left -= fraction;
            left < 0.0
        });
        let (_, generator) = &mut self.generators[chosen.unwrap_or(0)];
        generator.request(at, client)
    }
}
