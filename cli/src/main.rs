//! The `weir` command: arguments, progress and printing.

mod arguments;
mod commands;
mod printing;
mod progress;
mod shell;

use std::process::ExitCode;

use clap::Parser;
use weir_engine::run::Mode;
use weir_engine::{Error, Result};

use crate::arguments::{Arguments, Command, PipelineFile};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Exit {
    Done = 0,
    Failed = 1,
    Misuse = 2,
    /// Finished, but with rejected rows or calls without a cost.
    Incomplete = 3,
    Interrupted = 130,
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    // Plans nest deeply, and unoptimised builds have large frames.
    let runtime = tokio::runtime::Builder::new_multi_thread().thread_stack_size(8 << 20).enable_all().build();
    let outcome = runtime.map_err(Error::at("starting threads")).and_then(|runtime| {
        let outcome = runtime.block_on(run(arguments));
        // Dropping it would wait for abandoned calls, such as one to a Kafka cluster that is down.
        runtime.shutdown_timeout(std::time::Duration::from_secs(2));
        outcome
    });
    let exit = outcome.unwrap_or_else(|error| match error {
        Error::Io { source, .. } if source.kind() == std::io::ErrorKind::BrokenPipe => Exit::Done,
        error => {
            printing::error(&error);
            if error.is_misuse() { Exit::Misuse } else { Exit::Failed }
        }
    });
    ExitCode::from(exit as u8)
}

async fn run(Arguments { common, command }: Arguments) -> Result<Exit> {
    match command {
        Command::Init { name } => commands::pipeline::init(name.as_deref()),
        Command::Check { path, set, connect, mermaid, follow } => {
            let exit = if connect {
                commands::pipeline::connect(&common, path.as_deref()).await?
            } else {
                Exit::Done
            };
            match path.filter(|_| exit == Exit::Done) {
                Some(path) => {
                    commands::pipeline::check(&common, &PipelineFile { path, set }, mermaid, follow).await
                }
                None => Ok(exit),
            }
        }
        Command::Test { pipeline } => commands::pipeline::test(&common, &pipeline).await,
        Command::Run { pipeline, fresh, follow } => {
            commands::pipeline::run(
                &common,
                &pipeline,
                if fresh { Mode::Fresh } else { Mode::Resume },
                follow,
            )
            .await
        }
        Command::Replay { pipeline } => {
            commands::pipeline::run(&common, &pipeline, Mode::Replay, false).await
        }
        Command::Status { pipeline } => commands::status::status(&common, pipeline.as_deref()).await,
        Command::Usage(usage) => commands::usage::usage(&common, usage).await,
        Command::Sql(sql) => commands::sql::sql(&common, sql).await,
        Command::Serve(serve) => commands::serve::serve(&common, serve).await,
        Command::Token(token) => commands::token::token(&common, token),
        Command::Bill(bill) => commands::bill::bill(&common, bill).await,
        Command::Prices(prices) => commands::prices::prices(&common, prices),
        Command::Schema { of } => commands::schema::schema(of),
    }
}
