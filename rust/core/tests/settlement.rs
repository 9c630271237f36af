//! Every charge is settled against what really happened: backlog, pace and a tenant's turn.

mod common;

use common::{Rig, prompt, spec, tenant, with_target};
use kvgate_core::{BackendSpec, Config, Fault, Job, Reservation};

fn busy_rig(config: Config) -> Rig {
    let mut rig = Rig::new(config, vec![BackendSpec { abort_lag: (0.0, 0.0), ..spec("a", 1_000_000) }]);
    rig.teach_speeds(1.0);
    // An idle backend takes any job, so one stays running.
    let id = rig.stream(&prompt(0, 32), 1000);
    rig.wait(0.015);
    rig.progress(id, 1);
    rig
}

#[test]
fn a_prompt_that_the_engine_never_prefills_delays_no_one() {
    let endings: [fn(Reservation); 4] =
        [Reservation::unserved, drop, |it| it.fail(Fault::Busy), |it| it.fail(Fault::Broken)];
    let paced = Config { token_gap_target: Some(0.06), ..with_target(1.0) };
    for (ending, config) in
        endings.into_iter().flat_map(|end| [(end, Config::default()), (end, paced.clone())])
    {
        let mut rig = busy_rig(config);
        let large = rig.send(&prompt(1, 100_000), 16);
        let small = rig.send(&prompt(2, 32), 16);
        assert!(rig.waiting.contains_key(&small));
        ending(rig.running.remove(&large).unwrap());
        rig.wait(0.0);
        rig.wait(0.11);
        assert!(rig.running.contains_key(&small));
    }
}

#[test]
fn rejected_prompts_teach_nothing_of_the_speed_of_prefill() {
    let mut rig = busy_rig(Config { admission: kvgate_core::Admission::Off, ..Config::default() });
    let before = rig.backend(0).prefill_tokens_per_second.unwrap();
    for name in 1..=10 {
        let (rejected, served) =
            (rig.send(&prompt(name, 100_000), 16), rig.stream(&prompt(100 + name, 512), 1));
        rig.running.remove(&rejected).unwrap().unserved();
        rig.play(served, 1, 1.0);
    }
    let ratio = rig.backend(0).prefill_tokens_per_second.unwrap() / before;
    assert!((0.8..1.25).contains(&ratio), "{ratio}");
}

#[test]
fn a_tenant_does_not_lose_its_turn_for_a_prompt_that_was_rejected() {
    let mut rig =
        Rig::new(Config::default(), vec![BackendSpec { max_sequences: Some(1), ..spec("a", 1_000_000) }]);
    let mut send = |number, name, tokens| {
        rig.submit(&Job { tenant: tenant(number), ..rig.job(&prompt(name, tokens), 1) })
    };
    let (rejected, next) = (send(1, 0, 100_000), send(1, 1, 32));
    (2..20).for_each(|name| _ = send(2, name, 32));
    rig.running.remove(&rejected).unwrap().unserved();
    rig.wait(0.0);
    let mut turns_waited = 0;
    while !rig.running.contains_key(&next) {
        rig.finish(*rig.running.keys().next().unwrap());
        turns_waited += 1;
    }
    assert!(turns_waited <= 2, "{turns_waited}");
}
