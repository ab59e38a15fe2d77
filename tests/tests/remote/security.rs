//! TLS and API keys. The dev server has neither, so these talk to a server that only turns away.

use std::sync::Arc;

use axum::http::Response;
use scopetree_tests::{Running, Sandbox, sandbox};
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::{RootCertStore, ServerConfig, crypto};

const CERTIFICATES: &str = "set -e; new='openssl req -x509 -nodes -newkey ed25519'
    $new -subj /CN=ca -keyout ca.key -out ca.pem
    for name in server client; do
        $new -subj /CN=$name -keyout $name.key -out $name.pem -CA ca.pem -CAkey ca.key \
            -addext basicConstraints=CA:FALSE -addext subjectAltName=DNS:$name.test
    done";

/// Insists on a client certificate.
#[allow(deprecated)] // ring has no post-quantum algorithms, which a test does not need.
fn acceptor(site: &Sandbox) -> TlsAcceptor {
    let certificate = |name| CertificateDer::from_pem_file(site.cwd().join(name)).unwrap();
    let provider = Arc::new(crypto::ring::default_provider());
    let mut roots = RootCertStore::empty();
    roots.add(certificate("ca.pem")).unwrap();
    let clients = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone());
    let key = PrivateKeyDer::from_pem_file(site.cwd().join("server.key")).unwrap();
    let mut config = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_client_cert_verifier(clients.build().unwrap())
        .with_single_cert(vec![certificate("server.pem")], key)
        .unwrap();
    config.alpn_protocols = vec![b"h2".to_vec()];
    Arc::new(config).into()
}

/// Answers each call with "unauthenticated", quoting the key that came with it.
async fn turn_away(listener: TcpListener, acceptor: TlsAcceptor) {
    loop {
        let Ok(stream) = acceptor.accept(listener.accept().await.unwrap().0).await else {
            continue;
        };
        let Ok(mut connection) = h2::server::handshake(stream).await else { continue };
        while let Some(Ok((request, mut respond))) = connection.accept().await {
            let key = request.headers()["authorization"].to_str().unwrap();
            let response = Response::builder()
                .header("content-type", "application/grpc")
                .header("grpc-status", "16")
                .header("grpc-message", format!("got {key}"));
            respond.send_response(response.body(()).unwrap(), true).unwrap();
        }
    }
}

#[tokio::test]
#[ignore = "needs openssl"]
async fn the_key_and_the_client_certificate_reach_only_a_server_that_is_trusted() {
    let site = sandbox!();
    Running::start(site.program("sh").args(["-c", CERTIFICATES])).finish().await.expect_code(0);
    site.write("key", "dummy\n");
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("https://{}", listener.local_addr().unwrap());
    let worker = async |name: &str| {
        let args = format!(
            "worker --temporal {url} --queue q --api-key-file key --tls-ca ca.pem \
             --tls-cert client.pem --tls-key client.key --tls-server-name {name}"
        );
        site.run(args.split(' ')).await.expect_code(1).stderr
    };
    let clients = async {
        let trusted = worker("server.test").await;
        assert!(trusted.contains("got Bearer dummy"), "{trusted}");
        let misnamed = worker("other.test").await;
        assert!(misnamed.contains("certificate") && !misnamed.contains("dummy"), "{misnamed}");

        // The config's paths start at its own directory.
        site.write(
            "conf/config.toml",
            format!(
                "[[plugin]]\nid = 'shell'\n[[plugin]]\nid = 'temporal'\nurl = '{url}'\n\
                 api_key_file = '../key'\ntls_ca = '../ca.pem'\ntls_cert = '../client.pem'\n\
                 tls_key = '../client.key'\ntls_server_name = 'server.test'"
            ),
        );
        let script =
            "[[step]]\ncall = [{ tool = 'shell', input = { command = ':', queue = 'q' } }]";
        let mut run = site.run_script(script, &["--allow", "all", "--config", "conf/config.toml"]);
        let result = run.until("tool_result").await.to_string();
        assert!(result.contains("refused the job: got Bearer dummy"), "{result}");
    };
    tokio::select! {
        () = turn_away(listener, acceptor(&site)) => {}
        () = clients => {}
    }
}
