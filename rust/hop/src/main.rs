//! The two ends of `make bench`: a load generator, and replicas that answer at once. Both must use far less
//! CPU than any gateway between them, so that the gateway is what is measured.
//!
//! `kvgate-hop backend JSON` serves until it is killed. `kvgate-hop load JSON` prints its result as JSON.

mod backend;
mod load;

use std::error::Error;

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let tasks = tokio::task::LocalSet::new();
    match &arguments[..] {
        [role, config] if role == "backend" => {
            tasks.block_on(&runtime, backend::serve(serde_json::from_str(config)?))
        }
        [role, config] if role == "load" => {
            tasks.block_on(&runtime, load::run(serde_json::from_str(config)?))
        }
        _ => Err("usage: kvgate-hop backend|load JSON".into()),
    }
}
