//! TLS and SASL, against a real broker.

use std::process::Command;

use crate::broker::{Broker, spare_port};
use crate::kafka::{COPY, calls, published, set_up};
use crate::support::{Sandbox, finish};

const PASSWORD: &str = "correct-horse";

/// `ca.pem` signs `broker.pem` and `client.pem`. `stranger.pem` signs nothing.
pub fn make_certificates(folder: &Sandbox) {
    let signed = "-CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE";
    let named = format!("{signed} -addext subjectAltName=IP:127.0.0.1");
    for (name, signer) in [("ca", ""), ("stranger", ""), ("broker", &named), ("client", signed)] {
        let arguments = format!(
            "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN={name} \
             -keyout {name}.key -out {name}.pem {signer}"
        );
        finish(Command::new("openssl").args(arguments.split_whitespace()).current_dir(folder.path("")), "")
            .exits(0);
    }
    folder.write("keystore.pem", folder.read("broker.key") + &folder.read("broker.pem"));
    folder.write("misnamed.pem", folder.read("client.key") + &folder.read("client.pem"));
}

#[test]
fn tls_and_sasl_admit_the_right_client_and_no_error_shows_a_secret() {
    let keys = Sandbox::new();
    make_certificates(&keys);
    let at = |name: &str| keys.path(name).display().to_string();
    let (mutual, sasl, bare, misnamed) = (spare_port(), spare_port(), spare_port(), spare_port());
    let module = "org.apache.kafka.common.security";
    let properties = format!(
        "ssl.keystore.type=PEM\nssl.keystore.location={}\nssl.truststore.type=PEM\nssl.truststore.location={}
listener.security.protocol.map=CONTROLLER:PLAINTEXT,PLAINTEXT:PLAINTEXT,SSL:SSL,SASL_SSL:SASL_SSL,\
SASL_PLAINTEXT:SASL_PLAINTEXT,MISNAMED:SSL
listener.name.misnamed.ssl.keystore.location={}
listener.name.ssl.ssl.client.auth=required
listener.name.sasl_ssl.sasl.enabled.mechanisms=SCRAM-SHA-256,SCRAM-SHA-512
listener.name.sasl_ssl.scram-sha-256.sasl.jaas.config={module}.scram.ScramLoginModule required;
listener.name.sasl_ssl.scram-sha-512.sasl.jaas.config={module}.scram.ScramLoginModule required;
listener.name.sasl_plaintext.sasl.enabled.mechanisms=PLAIN
listener.name.sasl_plaintext.plain.sasl.jaas.config={module}.plain.PlainLoginModule required user_weir=\"{PASSWORD}\";",
        at("keystore.pem"),
        at("ca.pem"),
        at("misnamed.pem")
    );
    let listeners = [("SSL", mutual), ("SASL_SSL", sasl), ("SASL_PLAINTEXT", bare), ("MISNAMED", misnamed)];
    let users =
        [256, 512].map(|bits| format!("--add-scram=SCRAM-SHA-{bits}=[name=weir,password={PASSWORD}]"));
    let listeners = listeners.map(|(protocol, port)| format!("{protocol}://127.0.0.1:{port}"));
    let broker = Broker::start_with(&properties, &listeners, &[&users[0], &users[1]]);
    let sandbox = set_up(&broker, "safe", 1, COPY);
    let run = |port: u16, settings: &str, password: &str| {
        let connection = format!("{{type: kafka, brokers: '127.0.0.1:{port}', {settings}}}");
        sandbox.write("weir.yaml", format!("connections: {{kafka: {connection}}}"));
        let outcome = finish(sandbox.command(&["run", "p.yaml"]).env("SECRET", password), "");
        assert!(!format!("{outcome:?}").contains(password), "{outcome:?}");
        outcome
    };
    let sign_in = |mechanism| format!("sasl: {mechanism}, username: weir, password: {{env: SECRET}}");
    let ca = format!("ca: {}", at("ca.pem"));
    let certificate = format!("{ca}, certificate: {}", at("client.pem"));

    let admitted = [
        (mutual, format!("{certificate}, key: {{file: {}}}", at("client.key"))),
        (sasl, format!("{ca}, {}", sign_in("scram-sha-256"))),
        (sasl, format!("{ca}, {}", sign_in("scram-sha-512"))),
        (bare, sign_in("plain")),
    ];
    for ((port, settings), n) in admitted.iter().zip(0..) {
        broker.produce("safe-in", calls(n..n + 1));
        run(*port, settings, PASSWORD).exits(0);
    }
    assert_eq!(published(&broker, "safe"), [0, 1, 2, 3]);

    run(sasl, &admitted[1].1, "wrong-horse").exits(1).says("Authentication failed");
    run(bare, &admitted[3].1, "wrong-horse").exits(1).says("Authentication failed");
    let ask = |arguments: &[&str], password| finish(sandbox.command(arguments).env("SECRET", password), "");
    ask(&["check", "--connect"], "wrong-horse").exits(1).says("Authentication failed");
    ask(&["check", "--connect"], PASSWORD).exits(0).says("ok     kafka (kafka)");
    ask(&["sql", "SELECT * FROM contents('kafka')", "--format", "csv"], PASSWORD)
        .says("topic,safe-out,3 partitions");
    let stranger = format!("ca: {}, {}", at("stranger.pem"), sign_in("scram-sha-256"));
    run(sasl, &stranger, PASSWORD).exits(1).says("certificate verify failed");
    run(misnamed, &ca, PASSWORD).exits(1).says("certificate verify failed");
    run(mutual, &format!("{certificate}, key: {{env: SECRET}}"), "not-a-key").exits(1).says("ssl.key.pem");
}
