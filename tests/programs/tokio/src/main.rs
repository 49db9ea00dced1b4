//! The echo program of ../README.md, on tokio's work-stealing threads.

use std::io::Result;
use std::net::SocketAddr;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

const CONNECTIONS: usize = 4;
const ROUNDS: usize = 2000;

async fn serve(address: SocketAddr) -> Result<()> {
    let listener = TcpListener::bind(address).await?;
    loop {
        let (mut stream, _) = listener.accept().await?;
        stream.set_nodelay(true)?;
        tokio::spawn(async move {
            let (mut reader, mut writer) = stream.split();
            tokio::io::copy(&mut reader, &mut writer).await.unwrap();
        });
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
    stream.shutdown().await?;
    assert_eq!(stream.read(&mut [0]).await?, 0);
    Ok(ROUNDS)
}

async fn run_client(address: SocketAddr) -> Result<()> {
    let mut echoes = 0;
    for conversation in [address; CONNECTIONS].map(|address| tokio::spawn(converse(address))) {
        echoes += conversation.await??;
    }
    println!("{echoes} echoes");
    Ok(())
}

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().collect();
    let address = SocketAddr::from(([127, 0, 0, 1], arguments[2].parse().unwrap()));
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(4)
        .enable_io()
        .build()?;
    match arguments[1].as_str() {
        "server" => runtime.block_on(serve(address)),
        _ => runtime.block_on(run_client(address)),
    }
}
