//! The command line: parse, call, print.

mod daemons;
mod lab;
mod manifests;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::{Args, Parser, Subcommand};

/// Pod network, Services and load balancers for Kubernetes on your own machines.
#[derive(Parser)]
#[command(name = "marline", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a node's pod network, Services and load balancer
    Agent(daemons::Agent),
    /// Run the cluster-wide tasks; of any number of copies, one leads
    Controller(daemons::Controller),
    /// Print the objects that install Marline, for `kubectl apply -f -`
    Manifests(manifests::Manifests),
    /// Run a sealed cluster on this machine
    Lab(lab::Lab),
}

#[derive(Args)]
struct Connection {
    /// The kubeconfig [default: $KUBECONFIG, the pod's service account, or ~/.kube/config]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context [default: its current one]
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
}

impl From<Connection> for marline_client::Source {
    fn from(Connection { kubeconfig, context }: Connection) -> Self {
        Self { kubeconfig, context }
    }
}

fn block_on<T>(task: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(task);
    // A name lookup that hangs must not hold up the exit.
    runtime.shutdown_background();
    result
}

fn main() -> ExitCode {
    // A runtime calls a CNI plugin with no arguments.
    let mut arguments = std::env::args_os();
    if let (Some(program), None, Some(_)) = (arguments.next(), arguments.next(), std::env::var_os("CNI_COMMAND")) {
        return marline_agent::cni::main(Path::new(&program));
    }
    if cfg!(target_feature = "crt-static") {
        marline_kernel::process::use_built_in_resolver();
    }
    let result = match Cli::parse().command {
        Command::Agent(agent) => agent.run().map(|()| ExitCode::SUCCESS),
        Command::Controller(controller) => controller.run().map(|()| ExitCode::SUCCESS),
        Command::Manifests(manifests) => manifests.run().map(|()| ExitCode::SUCCESS),
        Command::Lab(lab) => lab.run(),
    };
    result.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::from(2)
    })
}
