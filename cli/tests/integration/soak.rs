//! Random `kill -9`s under load, a broker restart and a full disk, with Kafka on both sides.

use std::collections::BTreeMap;
use std::process::Command;
use std::time::Duration;

use crate::broker::Broker;
use crate::kafka::set_up;
use crate::support::{Sandbox, call, eventually, finish};

const PIPELINE: &str = "
name: soak
epoch_interval: 50ms
epoch_size: 16KiB
sources:
  calls: {type: kafka, connection: kafka, topic: soak-in, events: model_calls}
steps:
  # The meter would hide a message that is read twice, and this table would not.
  seen: {type: sql, query: SELECT output_tokens FROM calls}
  usage: {type: meter, input: calls}
  daily: {type: window, input: usage, size: 1d, select: {calls: count(*), output: sum(output_tokens)}}
sinks:
  seen: {type: table, input: seen}
  usage: {type: table, input: usage}
  daily: {type: table, input: daily}
  out: {type: kafka, connection: kafka, input: usage, topic: soak-out}
";

/// Runs the pipeline on a copy of its data in a small file system of its own, and copies it back.
const ON_A_FULL_DISK: &str = r#"
    mkdir small && mount -t tmpfs -o size=$(($(du -sk .weir | cut -f1) + 32))k none small && cp -a .weir small/ || exit 9
    "$0" run p.yaml --data small/.weir
    code=$?
    rm -r .weir && cp -a small/.weir . && exit $code
"#;

#[derive(Default)]
struct Load {
    /// Each call's largest output.
    calls: BTreeMap<usize, u64>,
    messages: u64,
    reported: u64,
}

impl Load {
    /// One message in four revises an earlier call.
    fn send(&mut self, broker: &Broker, random: &mut fastrand::Rng, count: usize) {
        let mut message = |_| {
            let id = if random.u8(..4) == 0 { random.usize(..=self.calls.len()) } else { self.calls.len() };
            let output = random.u64(1..1000);
            let largest = self.calls.entry(id).or_default();
            (*largest, self.messages, self.reported) =
                (output.max(*largest), self.messages + 1, self.reported + output);
            call(id, "acme", output)
        };
        broker.produce("soak-in", (0..count).map(&mut message).collect::<Vec<_>>());
    }
}

fn newest_commit(sandbox: &Sandbox) -> Option<std::ffi::OsString> {
    let manifests = std::fs::read_dir(sandbox.path(".weir/pipelines/soak/manifests")).ok()?;
    manifests.filter_map(|entry| Some(entry.ok()?.file_name())).max()
}

#[test]
fn kills_a_broker_restart_and_a_full_disk_lose_and_double_nothing() {
    let kills: usize = std::env::var("WEIR_SOAK_KILLS").map_or(200, |kills| kills.parse().unwrap());
    let (mut random, mut load, mut broker) = (fastrand::Rng::with_seed(9), Load::default(), Broker::start());
    let sandbox = set_up(&broker, "soak", 3, PIPELINE);
    for kill in 0..kills {
        let (before, mut run) = (newest_commit(&sandbox), sandbox.following());
        load.send(&broker, &mut random, 40);
        if kill == kills / 2 {
            broker.restart();
        }
        // Most kills wait for a commit, so that they land among epochs and not in start-up.
        if random.u8(..4) > 0 {
            eventually("a commit", || {
                newest_commit(&sandbox) != before || run.0.try_wait().unwrap().is_some()
            });
        }
        std::thread::sleep(Duration::from_millis(random.u64(..400)));
        assert_eq!(run.0.try_wait().unwrap(), None, "{}", sandbox.read("follow.log"));
    }

    load.send(&broker, &mut random, 1500);
    let mut full = Command::new("unshare");
    full.args(["-Urm", "sh", "-c", ON_A_FULL_DISK])
        .arg(sandbox.command(&[]).get_program())
        .current_dir(sandbox.path(""));
    if Command::new("unshare").args(["-Urm", "true"]).status().is_ok_and(|status| status.success()) {
        finish(&mut full, "").exits(1).says("No space left");
    } else {
        eprintln!("the full disk is skipped: it needs user namespaces");
    }

    sandbox.write("p.yaml", PIPELINE.replace("epoch_size: 16KiB\n", ""));
    sandbox.run().exits(0);
    let truth = (load.calls.len() as i64, load.calls.values().sum::<u64>() as i64);
    let expected = [format!("{},{}", truth.0, truth.1)];
    assert_eq!(
        sandbox.sql("SELECT count(*), sum(output_tokens) FROM seen"),
        [format!("{},{}", load.messages, load.reported)]
    );
    assert_eq!(sandbox.sql("SELECT count(*), sum(output_tokens) FROM usage"), expected);
    assert_eq!(sandbox.sql("SELECT sum(calls), sum(output) FROM daily"), expected);

    let number = |message: &serde_json::Value, key: &str| message[key].as_i64().unwrap();
    let messages: Vec<_> = broker.read_settled("soak-out").iter().map(|message| message.json()).collect();
    let mut published: Vec<_> = messages
        .iter()
        .map(|row| (number(row, "entry"), number(row, "calls"), number(row, "output_tokens")))
        .collect();
    published.sort_unstable();
    let published: Vec<String> =
        published.iter().map(|(entry, calls, output)| format!("{entry},{calls},{output}")).collect();
    assert_eq!(published, sandbox.sql("SELECT entry, calls, output_tokens FROM usage_ledger ORDER BY 1, 2"));
}
