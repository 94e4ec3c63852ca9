//! PanDA, against a fake that PanDA's own client accepts.

use std::process::Command;

use super::{Relay, Service, drill};
use crate::support::{Outcome, Sandbox, finish, python};

const STATE: &str = r#"{"tasks": [
    {"id": 1, "jobs": 25, "running": [3, 4]},
    {"id": 2, "jobs": 6000, "fail_every": 1},
    {"id": 3, "jobs": 10, "age": 120, "modified": 14400},
    {"id": 1000, "copies": 700, "user": "Group Production"}
]}"#;
const OIDC: [(&str, &str); 3] = [
    ("PANDA_AUTH", "oidc"),
    ("PANDA_AUTH_ID_TOKEN", "id-token-sesame"),
    ("PANDA_AUTH_VO", "atlas.production"),
];

struct Fake {
    home: Sandbox,
    server: Service,
}

impl Fake {
    fn start(has_tls: bool) -> Self {
        let home = Sandbox::new();
        home.write("state.json", STATE);
        let (state, tls) = (home.path("state.json"), home.path("tls"));
        let arguments = [state.to_str().unwrap(), tls.to_str().unwrap()];
        Self { server: Service::script("panda.py", &arguments[..=usize::from(has_tls)]), home }
    }

    fn change(&self, from: &str, to: &str) {
        let state = self.home.read("state.json");
        assert!(state.contains(from));
        self.home.write("state.new", state.replacen(from, to, 1));
        std::fs::rename(self.home.path("state.new"), self.home.path("state.json")).unwrap();
    }
}

fn sandbox(url: &str, source: &str) -> Sandbox {
    let sandbox = Sandbox::with(&format!(
        "name: p\nepoch_size: 1KiB\nsources:\n  s: {{type: panda, connection: grid, every: 100ms, {source}}}\n\
         sinks:\n  s: {{type: table, input: s}}\n"
    ));
    sandbox.write("token", "id-token-sesame\n");
    let connection =
        format!("{{type: panda, url: '{url}/api/v1', token: {{file: token}}, vo: atlas.production}}");
    sandbox.write("weir.yaml", format!("connections:\n  grid: {connection}\n"));
    sandbox
}

#[test]
fn listings_are_whole_or_fail() {
    let fake = Fake::start(false);
    let sandbox = sandbox(&fake.server.url(), "table: sites");
    for (query, row) in [
        (
            "task_name, log_url, record -> 'raw_task_params' ->> 'nEventsPerJob' FROM panda_task('grid', 1)",
            "mc.task.1,https://logs.example.org/1.log,100",
        ),
        ("count(*) FROM panda_tasks('grid')", "3"),
        ("count(*) FROM panda_tasks('grid', since => now() - interval '1 day')", "2"),
        (
            "count(*), count(DISTINCT jedi_task_id) FROM panda_tasks('grid', ['Test Caller', 'Group Production', 'Test Caller'])",
            "703,703",
        ),
        ("sum(jedi_task_id) FROM panda_tasks('grid', [1, 3, 1])", "4"),
        (
            "count(*) FROM panda_task('grid', 1) WHERE modification_time BETWEEN now() - interval '30 minutes' AND now()",
            "1",
        ),
        ("count(DISTINCT panda_id) FROM panda_jobs('grid', [1, 2])", "6025"),
        ("count(DISTINCT panda_id) FROM panda_jobs('grid', 2, unsuccessful => true)", "6000"),
        (
            "count(*), min(log_url) FROM panda_jobs('grid', 1, unsuccessful => true)",
            "3,https://logs.example.org/100000.out",
        ),
        ("count(*) FROM panda_jobs('grid', 3, recent => true)", "5"),
        ("string_agg(sitename, ' ' ORDER BY sitename) FROM panda_sites('grid')", "SITE_A SITE_B"),
    ] {
        assert_eq!(sandbox.sql(&format!("SELECT {query}")), [row], "{query}");
    }
    let ask = |call: &str| sandbox.weir(&["sql", &format!("SELECT * FROM {call}")]);
    ask("panda_tasks('grid', 'Nobody Known')")
        .exits(0)
        .says("only the tasks of Nobody Known, modified since");
    ask("panda_task('grid', 99)").exits(1).says("task 99: `grid` answered: Task not found");
    ask("panda_jobs('grid', 99)").exits(1).says("task 99");
    ask("panda_jobs('grid', 3)").exits(1).says("more than 90 days ago");
    ask("panda_tasks('grid', since => now() - interval '100 days')").exits(2).says("only the last 90 days");
    ask("panda_tasks('grid', 'Group.*')").exits(2).says("without patterns");
    ask("panda_jobs('grid', 1, failed => true)").exits(2).says("no argument named `failed`");
    fake.change("\n]}", "\n], \"lost_job\": 100007}");
    ask("panda_jobs('grid', 1)").exits(1).says("task 1: PanDA lists job 100007, but did not describe it");
    fake.change("\"lost_job\": 100007", "\"database_down\": true");
    ask("panda_jobs('grid', 1)").exits(1).says("task 1 has finished files, but PanDA listed no jobs");
}

#[test]
fn the_variables_of_pandas_own_client_serve_both() {
    let fake = Fake::start(true);
    let (home, url) = (&fake.home, format!("https://127.0.0.1:{}", fake.server.port));
    home.write("weir.yaml", "connections:\n  grid: {type: panda}\n");
    home.write("token", "id-token-sesame\n");
    let path = |name: &str| home.path(name).to_str().unwrap().to_owned();
    let with = |command: &mut Command, variables: &[(&str, &str)]| -> Outcome {
        // Without the second, the client looks up CERN's hosts.
        command.env("PANDA_URL_SSL", format!("{url}/server/panda")).env("PANDA_BEHIND_REAL_LB", "1");
        command.env("X509_CERT_DIR", path("tls/authorities")).env("no_proxy", "127.0.0.1");
        finish(command.envs(variables.iter().copied()), "")
    };
    let query = "SELECT max(task_name), count(*) FROM panda_task('grid', 1) JOIN panda_jobs('grid', 1) USING (jedi_task_id)";
    let weir =
        |variables: &[(&str, &str)]| with(&mut home.command(&["sql", query, "--format", "csv"]), variables);
    let script = "from pandaclient import Client as c\n\
                  task = c.get_task_details_json(1)[1][1]\n\
                  assert task['creationDate'].year > 2025 and len(c.get_job_descriptions(2)[1]) == 5500\n\
                  assert len(c.get_tasks_detailed_info_since(filters={'userName': 'Group Production'})[1]) == 500\n\
                  print(task['taskName'], len(c.getPandaIDsWithTaskID(1)[1]), sep=',')";
    let (proxy, limited) = (path("tls/proxy.pem"), path("tls/limited.pem"));
    for variables in [&OIDC[..], &[("X509_USER_PROXY", &proxy)]] {
        assert_eq!(with(python().args(["-c", script]), variables).exits(0).out.trim(), "mc.task.1,25");
        assert_eq!(weir(variables).exits(0).rows(), ["mc.task.1,25"]);
    }
    let oidc_but = |changed: &[(&str, &str)]| weir(&[&OIDC, changed].concat());
    oidc_but(&[("PANDA_AUTH_ID_TOKEN", &format!("file:{}", path("token")))]).exits(0);
    oidc_but(&[
        ("PANDA_URL_SSL", &url.replace("https", "http")),
        ("PANDA_API_URL_SSL", &format!("{url}/api/v1")),
    ])
    .exits(0);
    oidc_but(&[("PANDA_AUTH_VO", "")]).exits(2).says("set PANDA_AUTH_VO");
    let wrong =
        oidc_but(&[("PANDA_AUTH_ID_TOKEN", "hunter2")]).exits(1).says("task 1").says("PANDA_AUTH_ID_TOKEN");
    assert!(!wrong.err.contains("hunter2") && wrong.err.trim().lines().count() == 1, "{}", wrong.err);
    weir(&[("X509_USER_PROXY", &limited)]).exits(1).says("check X509_USER_PROXY");
    let stranger = ("X509_CERT_DIR", limited.as_str());
    oidc_but(&[stranger]).exits(1).says("check X509_CERT_DIR");
    oidc_but(&[stranger, ("PANDA_VERIFY_HOST", "off")]).exits(0);
    with(&mut home.command(&["check", "--connect"]), &OIDC)
        .exits(0)
        .says("grid (panda): signed in as Test Caller");
}

#[test]
fn followed_sources_give_each_change_once() {
    let fake = Fake::start(false);
    let sources = ["table: tasks", "table: jobs, tasks: 1", "table: sites"];
    let [tasks, jobs, sites] = sources.map(|source| sandbox(&fake.server.url(), source));
    let following = [&tasks, &jobs, &sites].map(Sandbox::following);
    tasks.await_rows("SELECT count(*) FROM s", &["3"]);
    jobs.await_rows("SELECT count(*) FROM s", &["23"]);
    sites.await_rows("SELECT status, count(*) FROM s GROUP BY 1", &["online,2"]);
    // The change bears an earlier time than the one before it.
    fake.change("\"jobs\": 25, \"running\": [3, 4]", "\"jobs\": 30, \"status\": \"done\", \"modified\": 60");
    fake.change("{\"tasks\"", "{\"site_status\": \"offline\", \"tasks\"");
    tasks.await_rows("SELECT status FROM s WHERE jedi_task_id = 1 ORDER BY 1", &["done", "running"]);
    jobs.await_rows("SELECT count(*), count(DISTINCT panda_id) FROM s", &["30,30"]);
    sites.await_rows("SELECT status, count(*) FROM s GROUP BY 1", &["offline,2"]);
    drop(following);
    for sandbox in [tasks, jobs, sites] {
        sandbox.run().exits(0).says("nothing new");
    }
}

#[test]
fn the_source_comes_through_crashes_and_troubles() {
    let fake = Fake::start(false);
    fake.change("6000", "1200");
    let relay = Relay::to(&fake.server.url());
    let prepare = |_: &str| sandbox(&relay.url(), "table: jobs, tasks: [1, 2]");
    let verify = |sandbox: &Sandbox, _: &str| {
        assert_eq!(sandbox.sql("SELECT count(*), count(DISTINCT panda_id) FROM s"), ["1223,1223"]);
    };
    drill::crashes(prepare, verify);
    drill::troubles(&relay, prepare, verify);
}
