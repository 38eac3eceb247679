//! Carries connections from the machine's loopback to the API server.
//!
//! The listener was made in the machine's network namespace and stays there, so the lab needs no
//! link to the machine.

use std::io;
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::thread;

use crate::Result;
use crate::error::Context;

pub fn start(port: u16) -> Result<()> {
    let listener = io::stdin().as_fd().try_clone_to_owned();
    let listener = TcpListener::from(listener.could_not("take the listener")?);
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            // A failure closes the client's connection, which tells it enough.
            thread::spawn(move || relay(&client, port));
        }
    });
    Ok(())
}

fn relay(client: &TcpStream, port: u16) -> io::Result<()> {
    let server = &TcpStream::connect((Ipv4Addr::LOCALHOST, port))?;
    let pump = |mut from: &TcpStream, mut to: &TcpStream| {
        let copied = to
            .set_nodelay(true)
            .and_then(|()| io::copy(&mut from, &mut to));
        to.shutdown(if copied.is_ok() {
            Shutdown::Write
        } else {
            Shutdown::Both
        })
    };
    thread::scope(|scope| {
        scope.spawn(|| pump(client, server));
        pump(server, client)
    })
}
