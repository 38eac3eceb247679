//! A Pod's `eth0`, or a Node's gateway, as frames: what the switch is given, and what it gives back.

use std::collections::BTreeMap;
use std::io::Read;
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use nix::errno::Errno;
use nix::ifaddrs::getifaddrs;
use nix::sys::socket::{bind, setsockopt, sockopt};
use seine_model::MacAddr;
use seine_model::wiring::{DEFAULT_GATEWAY, GATEWAY_MAC, PORT_MAC};
use socket2::{Domain, Socket, Type};

use super::packet::{Packet, place_of_fragment};
use super::stack::Stack;
use super::wait::{eventually, first_readable, patience};

pub const ETHERTYPE_IPV4: u16 = 0x0800;
pub const ETHERTYPE_ARP: u16 = 0x0806;
pub const ETHERTYPE_IPV6: u16 = 0x86dd;
const EVERY_ETHERTYPE: u16 = 3;
const NEIGHBOUR_ADVERTISEMENT: u8 = 136;

pub struct Wire {
    socket: Socket,
    pub mac: MacAddr,
    /// What the switch sends from.
    switch: MacAddr,
}

impl Stack {
    /// The Pod's own kernel still gets every frame too.
    pub fn tap(&self) -> Wire {
        self.tap_link("eth0", GATEWAY_MAC)
    }

    /// What a test sends here has no mark, like what the Node forwards.
    pub fn tap_gateway(&self) -> Wire {
        self.tap_link(DEFAULT_GATEWAY, PORT_MAC)
    }

    /// The Node's kernel gets nothing more from the switch.
    pub fn take_over_gateway(&self) -> Wire {
        self.nft(&format!(
            "add table inet deaf
             add chain inet deaf input {{ type filter hook prerouting priority -500; }}
             add rule inet deaf input iifname {DEFAULT_GATEWAY} drop"
        ));
        self.tap_gateway()
    }

    fn tap_link(&self, name: &str, switch: MacAddr) -> Wire {
        self.run(|| {
            let link = getifaddrs()
                .unwrap()
                .filter(|found| found.interface_name == name)
                .find_map(|found| found.address?.as_link_addr().copied())
                .unwrap();
            let protocol = i32::from(EVERY_ETHERTYPE.to_be()).into();
            let socket = Socket::new(Domain::PACKET, Type::RAW, Some(protocol)).unwrap();
            bind(socket.as_raw_fd(), &link).unwrap();
            // Until it was bound it heard every link, such as a new one's multicast reports.
            discard(&socket);
            setsockopt(&socket, sockopt::RcvBufForce, &(16 << 20)).unwrap();
            socket.set_read_timeout(Some(patience())).unwrap();
            let mac = MacAddr(link.addr().unwrap());
            Wire {
                socket,
                mac,
                switch,
            }
        })
    }

    /// The Pod's kernel gets no more IP, so it does not answer what a test makes up.
    pub fn take_over(&self) -> Wire {
        self.nft(
            "add table inet deaf
             add chain inet deaf input { type filter hook prerouting priority 0; policy drop; }",
        );
        self.tap()
    }
}

fn discard(mut socket: &Socket) {
    while first_readable([socket.as_fd()].into_iter(), Duration::ZERO).is_some() {
        socket.read_exact(&mut [0]).unwrap();
    }
}

pub fn ethertype_of(ip: &[u8]) -> u16 {
    match ip[0] >> 4 {
        4 => ETHERTYPE_IPV4,
        _ => ETHERTYPE_IPV6,
    }
}

pub fn frame(from: MacAddr, ethertype: u16, payload: &[u8]) -> Vec<u8> {
    [
        &GATEWAY_MAC.0,
        &from.0[..],
        &ethertype.to_be_bytes(),
        payload,
    ]
    .concat()
}

impl Wire {
    pub fn send(&self, packet: &Packet) {
        self.send_ip(&packet.bytes());
    }

    pub fn send_ip(&self, bytes: &[u8]) {
        self.send_frame(ethertype_of(bytes), bytes);
    }

    /// The mark is lost on a link that leaves the namespace, as a Pod's does.
    pub fn send_marked(&self, bytes: &[u8], mark: u32) {
        setsockopt(&self.socket, sockopt::Mark, &mark).unwrap();
        self.send_ip(bytes);
        setsockopt(&self.socket, sockopt::Mark, &0).unwrap();
    }

    pub fn send_frame(&self, ethertype: u16, payload: &[u8]) {
        let frame = frame(self.mac, ethertype, payload);
        // A flood can fill the kernel's receive queue, which comes before the switch.
        eventually("the link takes a frame", || {
            match self.socket.send(&frame) {
                Err(error) if error.raw_os_error() == Some(Errno::ENOBUFS as i32) => false,
                sent => sent.unwrap() == frame.len(),
            }
        });
    }

    /// `None` for a frame that the Pod itself sent.
    #[track_caller]
    fn read(&self) -> Option<(u16, Vec<u8>)> {
        let mut frame = vec![0; 1 << 17];
        let length = (&self.socket).read(&mut frame).expect("nothing arrived");
        if frame[6..12] == self.mac.0 {
            return None;
        }
        assert_eq!(frame[..12], [self.mac.0, self.switch.0].concat());
        let ethertype = u16::from_be_bytes([frame[12], frame[13]]);
        Some((ethertype, frame[14..length].into()))
    }

    /// What follows the Ethernet header in the next frame of this type.
    #[track_caller]
    pub fn receive_frame(&self, ethertype: u16) -> Vec<u8> {
        loop {
            match self.read() {
                Some((found, payload)) if found == ethertype => return payload,
                _ => {}
            }
        }
    }

    /// The next IP packet, apart from the answers to neighbour discovery.
    #[track_caller]
    pub fn receive(&self) -> Packet {
        loop {
            if let Some(packet) = self.read().and_then(traffic) {
                return packet;
            }
        }
    }

    /// Skips all that comes before `marker`.
    #[track_caller]
    pub fn receive_until(&self, marker: &Packet) {
        let marker = marker.bytes();
        while self.receive_frame(ethertype_of(&marker)) != marker {}
    }

    /// The next datagram, from fragments of any size and order. Nothing may come between them.
    #[track_caller]
    pub fn receive_reassembled(&self) -> Packet {
        let (mut parts, mut length) = (BTreeMap::new(), None);
        loop {
            let Some(frame) = self.read() else { continue };
            let Some(part) = traffic(frame.clone()) else {
                continue;
            };
            let (offset, is_last) = place_of_fragment(&frame.1);
            if is_last {
                length = Some(offset + part.payload.len());
            }
            assert_eq!(parts.insert(offset, part), None, "a fragment came twice");
            let payload = Vec::from_iter(parts.values().flat_map(|it| it.payload.clone()));
            if Some(payload.len()) == length {
                let header = |it: &Packet| (it.source, it.destination, it.protocol);
                assert!(parts.values().all(|it| header(it) == header(&parts[&0])));
                return Packet {
                    payload,
                    ..parts[&0]
                };
            }
        }
    }

    /// Forgets what has arrived, without reading it as packets.
    pub fn discard(&self) {
        discard(&self.socket);
    }

    /// Those that have arrived already.
    pub fn drain(&self) -> Vec<Packet> {
        let mut packets = Vec::new();
        while first_readable([self.socket.as_fd()].into_iter(), Duration::ZERO).is_some() {
            packets.extend(self.read().and_then(traffic));
        }
        packets
    }
}

fn traffic((ethertype, payload): (u16, Vec<u8>)) -> Option<Packet> {
    let packet = (ethertype != ETHERTYPE_ARP).then(|| Packet::parse(&payload))?;
    let advertises = packet.protocol == 58 && packet.payload[0] == NEIGHBOUR_ADVERTISEMENT;
    (!advertises).then_some(packet)
}
