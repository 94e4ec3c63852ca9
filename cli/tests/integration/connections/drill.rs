//! What every source and sink must come through with the same result.
//!
//! `prepare` is given a word that no other call gets, for naming a table or a stream. It returns a
//! sandbox with `p.yaml`. `verify` is given both once the pipeline has run to its end.

use super::{Relay, Trouble};
use crate::conformance::FAIL_POINTS;
use crate::support::{Sandbox, finish};

/// Crashes at each step of the first epoch, and then of the second if there is one.
pub fn crashes(mut prepare: impl FnMut(&str) -> Sandbox, mut verify: impl FnMut(&Sandbox, &str)) {
    let mut crashes = 0;
    for point in FAIL_POINTS {
        let word = point.replace('-', "_");
        let sandbox = prepare(&word);
        for passes in ["", "1*off->"] {
            let mut crashing = sandbox.command(&["run", "p.yaml"]);
            let outcome = finish(crashing.env("FAILPOINTS", format!("{point}={passes}return")), "");
            // A pipeline without an outside sink, or with one epoch, never reaches some points.
            if outcome.code != Some(0) {
                outcome.exits(1).says(point);
                crashes += 1;
            }
        }
        sandbox.run().exits(0);
        verify(&sandbox, &word);
    }
    assert!(crashes >= 3, "only {crashes} runs crashed");
}

/// The pipeline reaches its server through `relay`. Each trouble strikes the first request, then every
/// second one, and one run survives it. A lasting outage fails a run, and the next finishes the job.
pub fn troubles(
    relay: &Relay,
    mut prepare: impl FnMut(&str) -> Sandbox,
    mut verify: impl FnMut(&Sandbox, &str),
) {
    for (trouble, times) in [(Trouble::Outage, 12), (Trouble::TooMany, 2), (Trouble::Cut, 12)] {
        let word = format!("{trouble:?}").to_lowercase();
        let sandbox = prepare(&word);
        relay.plan(&[trouble, Trouble::Pass].repeat(times));
        sandbox.run().exits(0);
        assert!(relay.unmet() < 2 * times, "no request passed the relay");
        relay.plan(&[]);
        verify(&sandbox, &word);
    }
    let sandbox = prepare("down");
    relay.set_down(true);
    sandbox.run().exits(1);
    relay.set_down(false);
    sandbox.run().exits(0);
    verify(&sandbox, "down");
}
