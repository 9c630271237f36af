//! The built-in workloads.

use std::ops::RangeInclusive;

use rand::RngExt;
use rand_distr::Pareto;

use super::draw::Draw;
use super::prose::Passage;
use super::request::{Content, Conversation};
use super::source::{Draft, Source};

const REASONING_LIMIT: u32 = 32_768;

/// One-message chats that share nothing.
pub(super) fn unique(prompt: RangeInclusive<u32>, median_output: f64, max_tokens: u32) -> Source {
    Box::new(move |draw| {
        let output = draw.lognormal_output(median_output, max_tokens);
        draw.unique_chat(prompt.clone(), output).into()
    })
}

pub(super) fn pools() -> Source {
    let (mut short, mut long) = (unique(100..=600, 100.0, 1024), unique(2000..=3000, 100.0, 1024));
    Box::new(move |draw| if draw.rng.random_bool(0.2) { long(draw) } else { short(draw) })
}

pub(super) fn documents(draw: &mut Draw) -> Source {
    let system = draw.passage(128..=128);
    let documents: Vec<_> = (0..64).map(|_| draw.passage(1024..=4096)).collect();
    Box::new(move |draw| {
        let document = documents[draw.zipf(documents.len(), 0.8)];
        let output = draw.lognormal_output(32.0, 512);
        let mut conversation = Conversation::default();
        conversation.open("system").text(system);
        conversation.open("user").text(document).ask(draw.passage(48..=48), output.reply);
        output.of(conversation).into()
    })
}

/// A conversation that goes on from one request to the next.
#[derive(Clone)]
struct Chat {
    history: Conversation,
    turns: u32,
    /// Not counting the template's.
    tokens: u32,
}

impl Chat {
    fn new(system: Passage) -> Self {
        let mut history = Conversation::default();
        history.open("system").text(system);
        Self { history, turns: 0, tokens: system.tokens }
    }

    fn turn(
        &mut self,
        draw: &mut Draw,
        added: RangeInclusive<u32>,
        median_output: f64,
        max_tokens: u32,
    ) -> Draft {
        let (passage, output) = (draw.passage(added), draw.lognormal_output(median_output, max_tokens));
        self.history.open("user").ask(passage, output.reply);
        let request = output.of(self.history.clone());
        self.history.answer(output.reply);
        self.turns += 1;
        self.tokens += passage.tokens + output.reply.length;
        request.into()
    }
}

pub(super) fn agents(draw: &mut Draw) -> Source {
    let system = draw.passage(2048..=2048);
    let mut chats = vec![Chat::new(system); 64];
    Box::new(move |draw| {
        let index = draw.rng.random_range(0..chats.len());
        let chat = &mut chats[index];
        if draw.rng.random_bool(0.1) || chat.turns == 12 {
            *chat = Chat::new(system);
        }
        chat.turn(draw, 64..=640, 32.0, 1024)
    })
}

pub(super) fn long_agents(draw: &mut Draw) -> Source {
    const LIVE: usize = 16;
    const LARGEST_TOOL_RESULT: u32 = 4000;
    let system = draw.passage(8000..=8000);
    // The one that has rested longest is first.
    let mut chats = vec![Chat::new(system); LIVE];
    Box::new(move |draw| {
        // A chat sits out at least half a round between turns: that is its pause for tools.
        let mut chat = chats.remove(draw.rng.random_range(0..LIVE / 2));
        if chat.tokens + LARGEST_TOOL_RESULT > 149_000 {
            chat = Chat::new(system);
        }
        let added = if chat.turns == 0 { 42_000..=112_000 } else { 200..=LARGEST_TOOL_RESULT };
        let request = chat.turn(draw, added, 200.0, 8192);
        chats.push(chat);
        request
    })
}

pub(super) fn reasoning() -> Source {
    let lengths = Pareto::<f64>::new(2000.0, 1.2).expect("both parameters are positive");
    Box::new(move |draw| {
        let length = draw.rng.sample(lengths).min(30_000.0);
        let output = draw.output(length, REASONING_LIMIT);
        draw.unique_chat(200..=1500, output).into()
    })
}

pub(super) fn reasoning_short() -> Source {
    unique(200..=1500, 200.0, REASONING_LIMIT)
}

pub(super) fn embeddings() -> Source {
    Box::new(|draw| Content::Embedding(draw.passage(50..=500)).into())
}

/// Each adapter has a system prompt of its own.
pub(super) fn lora(draw: &mut Draw, adapters: usize) -> Source {
    let systems: Vec<_> = (0..adapters).map(|_| draw.passage(256..=256)).collect();
    Box::new(move |draw| {
        let adapter = draw.zipf(adapters, 0.8);
        Draft { adapter: Some(adapter), ..Chat::new(systems[adapter]).turn(draw, 100..=600, 64.0, 512) }
    })
}

pub(super) fn tenants() -> Source {
    let mut chat = unique(200..=1400, 100.0, 1024);
    Box::new(move |draw| Draft {
        tenant: if draw.rng.random_bool(0.05) { "light" } else { "flood" },
        ..chat(draw)
    })
}
