//! The echo program of ../README.md, on smol, which waits by inline system calls.

use std::io::Result;
use std::net::{Shutdown, SocketAddr};

use smol::io::{AsyncReadExt, AsyncWriteExt};
use smol::net::{TcpListener, TcpStream};

const CONNECTIONS: usize = 4;
const ROUNDS: usize = 2000;

async fn serve(address: SocketAddr) -> Result<()> {
    let listener = TcpListener::bind(address).await?;
    loop {
        let (stream, _) = listener.accept().await?;
        stream.set_nodelay(true)?;
        smol::spawn(async { smol::io::copy(stream.clone(), stream).await.unwrap() }).detach();
    }
}

async fn converse(address: SocketAddr) -> Result<usize> {
    let pattern: Vec<u8> = (0..251).cycle().take(100_251).collect();
    let mut stream = TcpStream::connect(address).await?;
    stream.set_nodelay(true)?;
    for round in 0..ROUNDS {
        let length = match round % 100 {
            99 => 100_000,
            _ => 1 + round * round % 4096,
        };
        let (sent, mut echoed) = (&pattern[round % 251..][..length], vec![0; length]);
        stream.write_all(sent).await?;
        stream.read_exact(&mut echoed).await?;
        assert!(echoed == sent, "round {round} differs");
    }
    stream.shutdown(Shutdown::Write)?;
    assert_eq!(stream.read(&mut [0]).await?, 0);
    Ok(ROUNDS)
}

async fn run_client(address: SocketAddr) -> Result<()> {
    let mut echoes = 0;
    for conversation in [address; CONNECTIONS].map(|address| smol::spawn(converse(address))) {
        echoes += conversation.await?;
    }
    println!("{echoes} echoes");
    Ok(())
}

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().collect();
    let address = SocketAddr::from(([127, 0, 0, 1], arguments[2].parse().unwrap()));
    match arguments[1].as_str() {
        "server" => smol::block_on(serve(address)),
        _ => smol::block_on(run_client(address)),
    }
}
