//! `serve`.

use std::path::{Path, PathBuf};

use clap::Args;
use tracing::level_filters::LevelFilter;
use weir_engine::config::{ConfigPath, Document, Duration, Size};
use weir_engine::pipeline::Pipeline;
use weir_engine::{Problem, Result};
use weir_server::serve::{Address, Followed, Limits, Options, TlsFiles};

use crate::arguments::{Common, assignment};
use crate::{Exit, progress};

#[derive(Args)]
pub struct Serve {
    /// The pipelines to follow; every stored table is served either way
    #[arg(value_name = "PIPELINE")]
    pipelines: Vec<PathBuf>,
    /// Set a parameter of each pipeline that has it
    #[arg(long, value_name = "NAME=VALUE", value_parser = assignment)]
    set: Vec<(String, String)>,
    /// Where Flight SQL listens: a port on loopback, or an address such as 0.0.0.0:4390
    #[arg(long, value_name = "ADDR", default_value = "4390")]
    flight: Address,
    /// Where HTTP listens
    #[arg(long, value_name = "ADDR", default_value = "4391")]
    http: Address,
    /// Serve TLS on both, with this PEM certificate chain
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<String>,
    /// The certificate's private key
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<String>,
    /// How long a query may take, from its arrival to its last row
    #[arg(long, value_name = "TIME", default_value = "5m")]
    query_timeout: Duration,
    /// How much memory one query may hold
    #[arg(long, value_name = "SIZE", default_value = "1GiB")]
    query_memory: Size,
    /// How many queries run at once; one token gets at most half
    #[arg(long, value_name = "COUNT", default_value = "64", value_parser = clap::value_parser!(u16).range(1..))]
    max_queries: u16,
}

fn declares(path: &Path, parameter: &str) -> Result<bool> {
    Ok(Document::read(path)?.root.get("params").is_some_and(|params| params.get(parameter).is_some()))
}

pub async fn serve(common: &Common, serve: Serve) -> Result<Exit> {
    super::pipeline::start_logging(common.log.unwrap_or(LevelFilter::INFO));
    let Serve { pipelines, set, flight, http, .. } = serve;
    for (name, _) in &set {
        // A file that cannot be read says so itself.
        if !pipelines.iter().any(|path| declares(path, name).unwrap_or(true)) {
            return Err(Problem::new(format!("--set {name}: no pipeline has such a parameter")).into());
        }
    }
    if serve.query_timeout.0.is_zero() {
        return Err(Problem::new("--query-timeout cannot be zero").into());
    }
    let files = serve.tls_cert.map(ConfigPath::new).zip(serve.tls_key.map(ConfigPath::new));
    let tls = files.map(|(certificate, key)| TlsFiles { certificate, key }.load()).transpose()?;
    let limits = Limits {
        time: serve.query_timeout.0,
        memory: serve.query_memory,
        concurrency: serve.max_queries.into(),
    };
    let engine = common.engine(pipelines.first().map(PathBuf::as_path))?;
    let store = common.store(pipelines.first().map(PathBuf::as_path))?;
    let follow = |path: PathBuf| {
        let (name, common, set) = (path.display().to_string(), common.clone(), set.clone());
        let load = move || {
            let own = set.iter().filter(|(name, _)| declares(&path, name).unwrap_or(false));
            Ok((common.engine(Some(&path))?, Pipeline::read(&path, &Vec::from_iter(own.cloned()))?))
        };
        Followed { name, load: Box::new(load) }
    };
    let (followed, options) =
        (pipelines.into_iter().map(follow).collect(), Options { flight, http, tls, limits });
    weir_server::serve::serve(&engine, &store, followed, options, progress::stop_on_signal()?).await?;
    Ok(Exit::Done)
}
