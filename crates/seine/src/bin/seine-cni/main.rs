//! The CNI plugin: it checks what the runtime asks for, and has the Node's agent do it.
//!
//! It runs for every sandbox, so it uses nothing of the agent's crate and starts no thread.

mod agent;
mod netns;

use std::io::{self, Read, Write};
use std::process::ExitCode;

use seine_api::cni::{
    Action, Code, Command, Error, Invocation, MAX_CONFIG, Reply, Request, Version,
};
use serde_json::{Value, json};

fn main() -> ExitCode {
    let mut config = Vec::new();
    let (output, status) = match run(&mut config) {
        Ok(output) => (output, ExitCode::SUCCESS),
        Err(error) => (Some(error.report(&config)), ExitCode::FAILURE),
    };
    match output.map_or(Ok(()), |output| writeln!(io::stdout(), "{output}")) {
        Ok(()) => status,
        Err(_) => ExitCode::FAILURE,
    }
}

fn run(config: &mut Vec<u8>) -> Result<Option<Value>, Error> {
    let environment = |name: &str| std::env::var_os(name);
    // Before standard input, so that someone who runs this by hand is not left waiting.
    let command = Command::from_environment(&environment)?;
    io::stdin()
        .take(MAX_CONFIG as u64 + 1)
        .read_to_end(config)
        .map_err(|error| Error::new(Code::IO, "cannot read the network config").because(error))?;
    match command {
        Some(command) => perform(Invocation::parse(command, &environment, config)?),
        None => Ok(Some(Version::report(config))),
    }
}

fn perform(invocation: Invocation) -> Result<Option<Value>, Error> {
    let Invocation {
        version,
        network,
        socket,
        action,
    } = invocation;
    let (request, netns) = match action {
        Action::Add {
            attachment,
            netns,
            pod,
            host_ports,
            previous,
        } => {
            let interface = attachment.interface.clone();
            let request = Request::Add {
                network,
                attachment,
                pod,
                host_ports,
            };
            let reply = agent::ask(&socket, &request, Some(netns::open(&netns)?))?;
            let Reply::Attached(attached) = reply else {
                let msg = "the Seine agent answered ADD without a result";
                return Err(Error::new(Code::UNDECODABLE, msg));
            };
            let result = previous.with(&attached, &interface, &netns, version);
            return Ok(Some(json!(result)));
        }
        Action::Check {
            attachment,
            netns,
            addresses,
            host_ports,
        } => (
            Request::Check {
                attachment,
                addresses,
                host_ports,
            },
            Some(netns::open(&netns)?),
        ),
        Action::Del(attachment) => (Request::Del { attachment }, None),
        Action::Gc(valid) => (Request::Gc { network, valid }, None),
        Action::Status => {
            // Whatever stops STATUS would stop ADD, and STATUS has one code to say so.
            let unavailable = |error| Error {
                code: Code::NOT_AVAILABLE,
                ..error
            };
            agent::ask(&socket, &Request::Status, None).map_err(unavailable)?;
            return Ok(None);
        }
        Action::Nothing => return Ok(None),
    };
    agent::ask(&socket, &request, netns).map(|_| None)
}
