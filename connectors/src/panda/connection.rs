//! The `panda` connection. What it leaves out comes from the variables that PanDA's own clients read.

use std::path::Path;

use async_trait::async_trait;
use schemars::JsonSchema;
use serde::Deserialize;
use weir_engine::config::{ConfigPath, Duration};
use weir_engine::{Connection, Content, Engine, Problem, Result, Secret};

use super::api::Panda;
use crate::net::Access;

const DEFAULT_URL: &str = "https://pandaserver.cern.ch:25443/api/v1";
const GRID_AUTHORITIES: &str = "/etc/grid-security/certificates";
/// What PanDA's own client allows, since the server reads each task apart.
const DEFAULT_TIMEOUT: Duration = Duration(std::time::Duration::from_mins(10));

/// A PanDA server. With no keys, it signs in as PanDA's own client would.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PandaConnection {
    /// The API's address, which ends in `/api/v1`. The default is `PANDA_API_URL_SSL`.
    url: Option<String>,
    /// An OIDC ID token. The default is `PANDA_AUTH_ID_TOKEN`, if `PANDA_AUTH` is `oidc`.
    token: Option<Secret>,
    /// The token's organisation, as `vo` or `vo.role`. The default is `PANDA_AUTH_VO`.
    vo: Option<String>,
    /// A PEM file with an X.509 proxy or certificate. The default is `X509_USER_PROXY`.
    certificate: Option<ConfigPath>,
    /// The certificate's private key, as PEM. By default it is in the certificate's file.
    key: Option<Secret>,
    /// A PEM file or a folder of the authorities to trust. The default is `X509_CERT_DIR`.
    ca: Option<ConfigPath>,
    /// How long one request may take. The default is 10m.
    timeout: Option<Duration>,
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn existing(path: String) -> Option<ConfigPath> {
    Path::new(&path).exists().then(|| ConfigPath::new(path))
}

fn url_from_variables() -> Option<String> {
    let older = || {
        Some(url::Url::parse(&variable("PANDA_URL_SSL")?).ok()?.origin().ascii_serialization() + "/api/v1")
    };
    variable("PANDA_API_URL_SSL").or_else(older)
}

/// With the name of the variable that gave it.
fn token_from_variables() -> Option<(Secret, &'static str)> {
    let names = ["PANDA_AUTH_ID_TOKEN", "OIDC_AUTH_TOKEN_FILE", "OIDC_AUTH_ID_TOKEN"];
    let (name, value) = names.into_iter().find_map(|name| Some((name, variable(name)?)))?;
    let path = if name.ends_with("_FILE") { Some(value.as_str()) } else { value.strip_prefix("file:") };
    Some((path.map_or_else(|| Secret::Env(name.into()), |path| Secret::File(ConfigPath::new(path))), name))
}

impl PandaConnection {
    /// With the advice for when the server turns these credentials down.
    pub(super) fn access(self, name: &str) -> Result<(Access, String)> {
        let lacks = |what: &str, help: &str| {
            Problem::new(format!("the connection `{name}` has no {what}")).help(help).under("connection")
        };
        let grid =
            || variable("X509_CERT_DIR").map(ConfigPath::new).or_else(|| existing(GRID_AUTHORITIES.into()));
        let mut access = Access {
            url: self.url.or_else(url_from_variables).unwrap_or_else(|| DEFAULT_URL.into()),
            trusts_anyone: self.ca.is_none() && variable("PANDA_VERIFY_HOST").as_deref() == Some("off"),
            ca: self.ca.or_else(grid),
            key: self.key,
            timeout: self.timeout.or(Some(DEFAULT_TIMEOUT)),
            ..Access::default()
        };
        let asks_for_oidc = self.certificate.is_none() && variable("PANDA_AUTH").as_deref() == Some("oidc");
        if self.token.is_some() || asks_for_oidc {
            let token = self.token.map(|token| (token, "its `token`")).or_else(token_from_variables);
            let (token, token_key) =
                token.ok_or_else(|| lacks("token", "set PANDA_AUTH_ID_TOKEN, or give it a `token`"))?;
            let from_variable = |name| Some((variable(name)?, name));
            let vo = self.vo.map(|vo| (vo, "its `vo`")).or_else(|| from_variable("PANDA_AUTH_VO"));
            let vo = vo.or_else(|| from_variable("OIDC_AUTH_VO"));
            let (vo, vo_key) =
                vo.ok_or_else(|| lacks("organisation", "set PANDA_AUTH_VO, or give it a `vo`"))?;
            (access.token, access.certificate) = (Some(token), self.certificate);
            access.fixed_headers.push(("origin", vo));
            return Ok((access, format!("check {token_key}, which may have expired, and {vo_key}")));
        }
        // SAFETY: `getuid` takes nothing and cannot fail.
        let usual = format!("/tmp/x509up_u{}", unsafe { libc::getuid() });
        let key = if self.certificate.is_some() { "its `certificate`" } else { "X509_USER_PROXY" };
        let proxy = || variable("X509_USER_PROXY").map(ConfigPath::new).or_else(|| existing(usual));
        access.certificate = self.certificate.or_else(proxy);
        let advice = match access.certificate {
            Some(_) => format!("check {key}: PanDA takes no proxy that has expired or is limited"),
            None => {
                "set X509_USER_PROXY, or PANDA_AUTH=oidc with PANDA_AUTH_ID_TOKEN and PANDA_AUTH_VO".into()
            }
        };
        Ok((access, advice))
    }
}

#[async_trait]
impl Connection for PandaConnection {
    const TYPE: &'static str = "panda";

    async fn probe(engine: &Engine, name: &str) -> Result<String> {
        Panda::connect(engine, name)?.whoami().await
    }

    async fn contents(_: &Engine, name: &str) -> Result<Vec<Content>> {
        let calls = [
            ("panda_task", ", TASK"),
            ("panda_tasks", ", USERS, SINCE"),
            ("panda_jobs", ", TASKS"),
            ("panda_sites", ""),
        ];
        let content = |(function, rest): (&str, &str)| Content {
            kind: "function",
            name: function.to_owned(),
            detail: format!("{function}('{name}'{rest})"),
        };
        Ok(calls.map(content).into())
    }
}
