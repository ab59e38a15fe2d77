//! The cookbook's server, over loopback. It signals this process, so there is only one test.

#![cfg(unix)]

#[path = "../examples/server.rs"]
mod server;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use rustix::process::{Signal, getpid, kill_process};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

async fn order(address: SocketAddr, millis: u64) -> String {
    let mut socket = TcpStream::connect(address).await.unwrap();
    socket.write_all(format!("GET /orders/{millis} HTTP/1.0\r\n\r\n").as_bytes()).await.unwrap();
    let mut reply = String::new();
    socket.read_to_string(&mut reply).await.unwrap();
    reply
}

async fn until(journal: &mut UnboundedReceiver<String>, start: &str) {
    while !journal.recv().await.expect("the server has ended").starts_with(start) {}
}

/// Sends SIGTERM during an order. Gives the reply, and what the server did from then on.
async fn terminate_during(millis: u64, grace: Duration) -> (String, Vec<String>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (address, (writer, mut journal)) = (listener.local_addr().unwrap(), unbounded_channel());
    let server = server::run(listener, grace, Arc::new(move |line| writer.send(line).unwrap()));
    let client = async {
        // The signal handler is in place by now.
        until(&mut journal, "listening").await;
        // The first order breaks the worker, and the second shows that it is back.
        order(address, 13).await;
        order(address, 0).await;
        until(&mut journal, "receipt 0 sent").await;
        let terminate = async {
            until(&mut journal, &format!("order {millis} begun")).await;
            kill_process(getpid(), Signal::TERM).unwrap();
        };
        tokio::join!(order(address, millis), terminate).0
    };
    let (closed, reply) = tokio::join!(server, client);
    closed.unwrap();
    let mut lines = Vec::new();
    while let Some(line) = journal.recv().await {
        lines.push(line);
    }
    lines.retain(|line| line.starts_with("order") || line.starts_with("pool"));
    (reply, lines)
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn no_handler_outlives_the_close() {
    let (reply, lines) = terminate_during(200, Duration::from_secs(600)).await;
    assert!(reply.contains("200 OK") && reply.ends_with("order 200 saved\n"), "{reply}");
    assert_eq!(lines, ["order 200 saved", "pool closed"]);

    let (reply, lines) = terminate_during(9_000_000, Duration::from_millis(20)).await;
    assert!(reply.contains("503"), "{reply}");
    assert_eq!(lines, ["order 9000000 rolled back", "pool closed"]);
}
