//! Images are files of their session, within limits.

use scopetree_host::testing::{ScriptedModel, TestHost};
use scopetree_host::{ErrorCode, Host, Image, Limits};
use serde_json::json;

const GIF: &[u8] = b"GIF89a pixels";

#[tokio::test]
async fn an_image_is_refused_past_the_limits_or_for_a_model_that_reads_none() {
    let host = Host::builder().limits(Limits::new().image_bytes(2 * GIF.len()));
    let test = TestHost::start_with(host, []).await;
    let refusal = async |data: &[u8]| test.session().store_image(data).await.unwrap_err().code();
    assert_eq!(refusal(b"<svg/>").await, ErrorCode::InvalidArgument);
    for _ in 0..2 {
        let image = test.session().store_image(GIF).await.unwrap();
        assert_eq!(test.session().read_image(&image).await.unwrap(), GIF);
    }
    assert_eq!(refusal(GIF).await, ErrorCode::LimitReached);

    let blind = test.agent(ScriptedModel::new()).await;
    assert_eq!(blind.store_image(GIF).await.unwrap_err().code(), ErrorCode::Unsupported);
    test.close().await;
}

#[tokio::test]
async fn a_name_reaches_only_the_sessions_own_images() {
    let test = TestHost::start([]).await;
    let other = test.location().open(Default::default()).await.unwrap();
    let theirs = other.store_image(GIF).await.unwrap();
    test.session().store_image(GIF).await.unwrap();
    for name in [theirs.id().to_owned(), format!("../{}/{}", other.id(), theirs.id())] {
        let forged = json!({"image": name, "media_type": "image/gif", "bytes": 1});
        let forged: Image = serde_json::from_value(forged).unwrap();
        assert!(test.session().read_image(&forged).await.is_err());
    }
    test.close().await;
}

#[cfg(unix)]
#[tokio::test]
async fn the_files_go_when_the_session_is_no_longer_stored() {
    use std::time::{Duration, SystemTime};

    use scopetree_host::store::Retention;

    let state = tempfile::tempdir().unwrap();
    let host = Host::builder().state_dir(state.path()).retention(Retention::new().sessions(0));
    let test = TestHost::start_with(host, []).await;
    test.session().store_image(GIF).await.unwrap();
    let dir = state.path().join("images").join(test.session().id().as_str());
    let yesterday = SystemTime::now() - Duration::from_secs(24 * 60 * 60);
    std::fs::File::open(&dir).unwrap().set_modified(yesterday).unwrap();
    test.host().prune().await.unwrap();
    assert!(dir.exists());
    test.session().close().await.unwrap();
    test.host().prune().await.unwrap();
    assert!(!dir.exists());
    test.close().await;
}
