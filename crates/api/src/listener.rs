//! The TCP ports that agents and controllers serve.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use socket2::{Domain, Socket, Type};
use tokio::net::TcpListener;

/// Either unspecified address means every address, of both families where the kernel has IPv6.
pub fn bind(address: SocketAddr, backlog: i32) -> io::Result<TcpListener> {
    let open = |address: SocketAddr| {
        Socket::new(Domain::for_address(address), Type::STREAM, None).map(|it| (it, address))
    };
    let (socket, address) = match address.ip().is_unspecified() {
        true => open((Ipv6Addr::UNSPECIFIED, address.port()).into())
            .or_else(|_| open((Ipv4Addr::UNSPECIFIED, address.port()).into()))?,
        false => open(address)?,
    };
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_address(true)?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    socket.listen(backlog)?;
    TcpListener::from_std(socket.into())
}
