//! How the two ends find each other.

use std::io;
use std::net::{Ipv4Addr, TcpListener, TcpStream, UdpSocket};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};

use anyhow::{Context, Result};
use socket2::Socket;

use super::Server;
use super::serving::reply;

#[derive(Clone, Copy)]
pub enum Transport {
    /// Nagle's batching is the kernel's best case for a stream, and of no use to a round trip.
    Tcp {
        no_delay: bool,
    },
    Udp,
    Unix,
}

impl Transport {
    /// Tells the parent where it listens, and waits for one client.
    pub fn accept(self) -> Result<Socket> {
        match self {
            Self::Tcp { no_delay } => Ok(tcp_socket(listen()?.accept()?.0, no_delay)?),
            Self::Udp => {
                let socket = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))?;
                reply(&socket.local_addr()?.port())?;
                socket.connect(socket.recv_from(&mut [0])?.1)?;
                Ok(socket.into())
            }
            Self::Unix => {
                let listener = UnixListener::bind_addr(&unix_name(std::process::id())?)?;
                reply(&0)?;
                Ok(listener.accept()?.0.into())
            }
        }
    }

    pub fn connect(self, server: Server) -> io::Result<Socket> {
        let address = (Ipv4Addr::LOCALHOST, server.port);
        match self {
            Self::Tcp { no_delay } => tcp_socket(TcpStream::connect(address)?, no_delay),
            Self::Udp => {
                let socket = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))?;
                socket.connect(address)?;
                socket.send(&[0])?;
                Ok(socket.into())
            }
            Self::Unix => Ok(UnixStream::connect_addr(&unix_name(server.pid)?)?.into()),
        }
    }
}

pub fn listen() -> Result<TcpListener> {
    let listener =
        TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).context("cannot listen on 127.0.0.1")?;
    reply(&listener.local_addr()?.port())?;
    Ok(listener)
}

pub fn tcp_socket(stream: TcpStream, no_delay: bool) -> io::Result<Socket> {
    if no_delay {
        stream.set_nodelay(true)?;
    }
    Ok(stream.into())
}

fn unix_name(server: u32) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("accel-bench-{server}"))
}
