//! `seine ask`, which runs in a program's Pod and passes one request to its socket.

use std::io::{self, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::thread;

use anyhow::Result;
use seine_api::query::short_answer;

use super::Ending;
use super::fleet::Role;

#[derive(clap::Args)]
pub struct Args {
    role: Role,
    request: String,
    /// Stop when standard input ends. Nothing else tells a process in a Pod that its caller has left
    #[arg(long)]
    tied: bool,
}

pub fn run(args: &Args) -> Result<Ending> {
    let mut socket = match UnixStream::connect(args.role.socket()) {
        Ok(socket) => socket,
        Err(error) => {
            let reason = format!("it is not listening, so see its log: {error}");
            super::print(&short_answer(Err::<(), _>(reason))?)?;
            return Ok(Ending::Incomplete);
        }
    };
    writeln!(socket, "{}", args.request)?;
    if args.tied {
        let socket = socket.try_clone()?;
        thread::spawn(move || {
            // Any end will do.
            let _ = io::copy(&mut io::stdin(), &mut io::sink());
            socket.shutdown(Shutdown::Both)
        });
    }
    io::copy(&mut socket, &mut io::stdout())?;
    Ok(Ending::Fine)
}
