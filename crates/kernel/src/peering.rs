//! Sockets for talking to routers.
#![allow(unsafe_code)]

use std::io::{self, IoSliceMut};
use std::net::{IpAddr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::os::fd::AsRawFd;

use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg, setsockopt, sockopt};
use socket2::{Domain, Protocol, SockAddr, Socket, Type};
use tokio::io::Interest;
use tokio::net::{TcpSocket, UdpSocket};

use crate::error::{During, Result};

/// Routers that check how far a packet has come (RFC 5082) expect it to start with this.
const HOP_LIMIT: u32 = 255;
/// The class of network control traffic (RFC 4594).
const CS6: u32 = 0xc0;

/// The way to a router.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Way {
    pub to: SocketAddr,
    pub from: Option<IpAddr>,
    /// The name and index of the only interface to use.
    pub interface: Option<(String, u32)>,
}

/// `struct tcp_md5sig` of `linux/tcp.h`.
#[repr(C)]
struct Md5Key {
    address: [u8; 128],
    flags_and_prefix: [u8; 2],
    length: u16,
    interface: i32,
    key: [u8; 80],
}

impl Way {
    fn scoped(&self, address: IpAddr, port: u16) -> SocketAddr {
        match (address, &self.interface) {
            (IpAddr::V6(address), Some((_, index))) if address.is_unicast_link_local() => {
                SocketAddrV6::new(address, port, 0, *index).into()
            }
            _ => SocketAddr::new(address, port),
        }
    }

    /// The router's address, as a socket takes it.
    pub fn router(&self, port: u16) -> SocketAddr {
        self.scoped(self.to.ip(), port)
    }

    fn socket(&self, kind: Type) -> io::Result<Socket> {
        let socket = Socket::new(Domain::for_address(self.to), kind.nonblocking(), None)?;
        if self.to.is_ipv4() {
            socket.set_ttl_v4(HOP_LIMIT).and_then(|()| socket.set_tos_v4(CS6))?;
        } else {
            socket.set_unicast_hops_v6(HOP_LIMIT).and_then(|()| socket.set_tclass_v6(CS6))?;
        }
        self.interface.iter().try_for_each(|(name, _)| socket.bind_device(Some(name.as_bytes())))?;
        Ok(socket)
    }

    fn bind_source(&self, socket: &Socket) -> Result<()> {
        let bind = |from: &IpAddr| {
            socket.bind(&self.scoped(*from, 0).into()).during(format_args!("use the source address {from}"))
        };
        self.from.iter().try_for_each(bind)
    }

    /// A socket that is ready to connect, and signs its segments with `password` (RFC 2385).
    pub fn tcp(&self, password: Option<&[u8]>) -> Result<TcpSocket> {
        let socket = self
            .socket(Type::STREAM)
            .and_then(|it| it.set_tcp_nodelay(true).map(|()| it))
            .during("open a TCP socket")?;
        self.bind_source(&socket)?;
        if let Some(password) = password {
            let signed = sign(&socket, &self.to.into(), password).during("sign a TCP connection");
            signed.map_err(|error| error.needing("TCP MD5 signatures (CONFIG_TCP_MD5SIG)"))?;
        }
        Ok(TcpSocket::from_std_stream(socket.into()))
    }

    /// The address that packets on this way come from.
    pub fn source(&self) -> Result<IpAddr> {
        let socket = self.socket(Type::DGRAM).during("open a UDP socket")?;
        self.bind_source(&socket)?;
        let local = socket
            .connect(&self.router(self.to.port()).into())
            .and_then(|()| std::net::UdpSocket::from(socket).local_addr());
        Ok(local.during(format_args!("reach {}", self.to.ip()))?.ip())
    }

    /// A socket that sends BFD packets from one of the ports that RFC 5881 allows, trying from the `nth` on.
    pub fn bfd_sender(&self, from: IpAddr, nth: u16) -> Result<std::net::UdpSocket> {
        let socket = self.socket(Type::DGRAM).during("open a UDP socket")?;
        let bind = |offset: u16| socket.bind(&self.scoped(from, nth.wrapping_add(offset) | 0xc000).into());
        (1..100).fold(bind(0), |bound, offset| bound.or_else(|_| bind(offset))).during("find a port for BFD")?;
        Ok(socket.into())
    }

    /// A socket that gets only this router's packets to `port`, so that other sessions and programs can use it too.
    pub fn bfd_receiver(&self, at: IpAddr, port: u16) -> Result<Receiver> {
        let open = || {
            let socket = self.socket(Type::DGRAM)?;
            socket.set_reuse_address(true)?;
            if at.is_ipv4() {
                setsockopt(&socket, sockopt::Ipv4RecvTtl, &true)
            } else {
                setsockopt(&socket, sockopt::Ipv6RecvHopLimit, &true)
            }?;
            socket.bind(&self.scoped(at, port).into())?;
            socket.connect(&self.router(0).into())?;
            UdpSocket::from_std(socket.into())
        };
        open().map(Receiver).during(format_args!("use UDP port {port} for BFD"))
    }
}

fn sign(socket: &Socket, peer: &SockAddr, password: &[u8]) -> io::Result<()> {
    let mut key = Md5Key {
        address: [0; 128],
        flags_and_prefix: [0; 2],
        length: password.len() as u16,
        interface: 0,
        key: [0; 80],
    };
    key.key.get_mut(..password.len()).ok_or(io::ErrorKind::InvalidInput)?.copy_from_slice(password);
    // SAFETY: a `SockAddr` has `len` initialised bytes at its pointer.
    let address = unsafe { std::slice::from_raw_parts(peer.as_ptr().cast::<u8>(), peer.len() as usize) };
    key.address[..address.len()].copy_from_slice(address);
    let (value, size) = ((&raw const key).cast(), size_of::<Md5Key>() as libc::socklen_t);
    // SAFETY: the pointer is to `size` bytes, which the call copies.
    match nix::Error::result(unsafe {
        libc::setsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_MD5SIG, value, size)
    }) {
        Err(nix::Error::ENOPROTOOPT) => Err(nix::Error::EOPNOTSUPP.into()),
        result => Ok(result.map(drop)?),
    }
}

pub struct Receiver(UdpSocket);

impl Receiver {
    /// The next datagram's length, and the TTL or hop limit that it came with.
    pub async fn receive(&self, buffer: &mut [u8]) -> io::Result<(usize, i32)> {
        let receive = || {
            let (mut control, mut buffers) = (nix::cmsg_space!(i32), [IoSliceMut::new(buffer)]);
            let message = recvmsg::<()>(self.0.as_raw_fd(), &mut buffers, Some(&mut control), MsgFlags::empty())?;
            let hops = message.cmsgs()?.find_map(|control| match control {
                ControlMessageOwned::Ipv4Ttl(hops) | ControlMessageOwned::Ipv6HopLimit(hops) => Some(hops),
                _ => None,
            });
            Ok((message.bytes, hops.unwrap_or(0)))
        };
        self.0.async_io(Interest::READABLE, receive).await
    }
}

/// Sends and receives ICMPv6 on one interface. The kernel sees to the checksums.
pub struct Icmp(UdpSocket, u32);

impl Icmp {
    pub fn open(name: &str, index: u32) -> Result<Self> {
        let open = || {
            let socket = Socket::new(Domain::IPV6, Type::RAW.nonblocking(), Some(Protocol::ICMPV6))?;
            socket.bind_device(Some(name.as_bytes()))?;
            socket.set_multicast_hops_v6(HOP_LIMIT)?;
            socket.set_multicast_loop_v6(false)?;
            UdpSocket::from_std(socket.into())
        };
        Ok(Self(open().during(format_args!("open an ICMPv6 socket on {name}"))?, index))
    }

    pub async fn send(&self, group: Ipv6Addr, message: &[u8]) -> Result<()> {
        self.0.send_to(message, SocketAddrV6::new(group, 0, 0, self.1)).await.map(drop).during("look for a router")
    }

    /// The next message from a link-local address, and that address.
    pub async fn receive<'a>(&self, buffer: &'a mut [u8]) -> Result<(&'a [u8], IpAddr)> {
        loop {
            let (length, from) = self.0.recv_from(buffer).await.during("listen for a router")?;
            if matches!(from.ip(), IpAddr::V6(address) if address.is_unicast_link_local()) {
                return Ok((&buffer[..length], from.ip()));
            }
        }
    }
}
