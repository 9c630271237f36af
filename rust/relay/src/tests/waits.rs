//! How a wait that has several causes is reported.

use kvgate_core::BackendId;

use super::engine::Script;
use super::harness::{Harness, sleep_seconds};

#[tokio::test(start_paused = true)]
async fn the_causes_of_a_wait_are_listed_longest_first() {
    for (seconds_full, seconds_down, expected) in [(7, 3, "sequences, health"), (3, 7, "health, sequences")] {
        let harness = Harness::with_one_slot(Script::silence_after_one_event);
        let set_up = |is_up| harness.gateway.dispatcher().set_reported_up(BackendId::named("b0"), is_up);
        let running = harness.begin().await;
        let backend_is_full_and_then_down = async {
            sleep_seconds(seconds_full).await;
            set_up(false);
            drop(running);
            sleep_seconds(seconds_down).await;
            set_up(true);
        };
        let (reply, ()) = tokio::join!(harness.begin(), backend_is_full_and_then_down);
        assert_eq!(reply.headers()["x-kvgate-waited-for"], expected);
        let counted = |cause: &str| harness.state()["wait_seconds"][cause].as_f64().unwrap().round() as u64;
        assert_eq!((counted("sequences"), counted("health")), (seconds_full, seconds_down));
    }
}
