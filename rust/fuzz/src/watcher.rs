//! The stream watcher: no panic, bounded memory, and the same result however the bytes are cut up.
//! An input's first three bytes choose the cuts and some padding, and the rest is the reply.
#![no_main]

#[path = "../../relay/src/api/watcher.rs"]
mod watch;

use kvgate_core::Usage;
use watch::{Watcher, opening_error, response_id};

const MOST_HELD: usize = 12 * 1024;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&[size, cut, padding], reply)) = input.split_first_chunk() else { return };
    // The first `~` grows, so that a short input can reach the watcher's limits.
    let mut reply = reply.to_vec();
    if let Some(at) = memchr::memchr(b'~', &reply) {
        reply.splice(at..at, vec![b'~'; 40 * usize::from(padding)]);
    }
    let whole = watch([&reply[..]].into_iter());
    let (first, second) = reply.split_at(reply.len() * usize::from(cut) / 255);
    assert_eq!(watch([first, second].into_iter()), whole);
    assert_eq!(watch(reply.chunks(1 + usize::from(size) + reply.len() / 512)), whole);
    opening_error(&reply);
    response_id(&reply);
});

fn watch<'a>(chunks: impl Iterator<Item = &'a [u8]>) -> (u32, bool, Usage, f32) {
    let mut watcher = Watcher::new(true);
    for chunk in chunks {
        watcher.feed(chunk);
        assert!(watcher.held() <= MOST_HELD);
    }
    (watcher.events, watcher.ended, watcher.usage, watcher.event_text())
}
