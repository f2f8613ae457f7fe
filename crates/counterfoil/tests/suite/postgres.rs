//! What is particular to PostgreSQL.

use crate::scene::{Scene, busy_chain, transfers_section};
use counterfoil_testkit::{Kind, TcpProxy};
use std::sync::atomic::Ordering::SeqCst;

#[tokio::test]
async fn g1_a_commit_whose_reply_is_lost_is_neither_repeated_nor_taken_for_a_rival() {
    let scene = Scene::new(Kind::Postgres, busy_chain(20)).await;
    let port = scene.store.postgres.as_ref().unwrap().port;
    let proxy = TcpProxy::start(port, b"COMMIT").await;
    scene.project.edit(&format!(":{port}/"), &format!(":{}/", proxy.port));
    let _running = scene.follow().await;
    for (depth, blocks) in [(0, 5), (3, 3), (0, 1)] {
        proxy.replies_to_lose.store(1, SeqCst);
        scene.fork(depth, blocks);
        scene.caught_up().await;
        assert_eq!(proxy.replies_to_lose.load(SeqCst), 0);
    }
}

#[tokio::test]
async fn schemas_keep_pipelines_apart() {
    let scene = Scene::new(Kind::Postgres, busy_chain(20)).await;
    let other = transfers_section("other", &scene.store.sink(), "transfers").replacen(
        "chain =",
        "schema = \"Far-Away\"\nchain =",
        1,
    );
    scene.project.edit("[pipelines.token]\n", &format!("{other}[pipelines.token]\n"));
    scene.catch_up().await;
    let count = "SELECT count(*) FROM \"Far-Away\".transfers";
    assert_eq!(scene.store.query(count).await, [[scene.expected().len().to_string()]]);
    scene.project.succeed("reset other --yes").await;
    assert!(scene.store.try_query(count).await.is_err());
    let types = scene.store.query("SELECT data_type FROM information_schema.columns WHERE table_name = 'transfers' ORDER BY ordinal_position").await;
    assert_eq!(
        types.concat(),
        ["bigint", "timestamp with time zone", "text", "bigint", "bigint", "text", "text", "text", "numeric"]
    );
}

#[tokio::test]
async fn a_wrong_password_or_a_missing_privilege_is_a_clear_error() {
    let scene = Scene::new(Kind::Postgres, busy_chain(5)).await;
    scene
        .store
        .query("CREATE USER app PASSWORD 's3cret/@'; REVOKE CREATE ON SCHEMA public FROM PUBLIC")
        .await;
    let mut user = "postgres@";
    for (next, cause) in [
        ("app@", "password"),
        ("app:s3cret@", "Check the user and the password"),
        ("app:s3cret%2F%40@", "Grant this user"),
    ] {
        scene.project.edit(&format!("//{}", std::mem::replace(&mut user, next)), &format!("//{next}"));
        assert!(!scene.project.run("run --once").await.expect(1, &[cause]).stderr.contains("s3cret"));
        assert_eq!(
            scene.store.query("SELECT count(*) FROM pg_tables WHERE schemaname = 'public'").await,
            [["0"]]
        );
    }
    scene.store.query("GRANT CREATE ON SCHEMA public TO app").await;
    scene.catch_up().await;
    assert!(!scene.project.succeed("status").await.stdout.contains("s3cret"));
    scene.store.query("REVOKE CREATE ON SCHEMA public FROM app").await;
    scene.fork(2, 3);
    scene.catch_up().await;
    scene.store.query("REVOKE DELETE ON transfers FROM app").await;
    scene.project.run("run --once").await.expect(1, &["lacks DELETE"]);
    scene.project.edit(&scene.store.database(), "nowhere");
    scene.project.run("run --once").await.expect(1, &["Create the database"]);
}

#[tokio::test]
async fn tls_is_used_and_verified_as_the_url_asks() {
    let mut scene = Scene::new(Kind::Postgres, busy_chain(5)).await;
    scene.store.query("CREATE USER app SUPERUSER PASSWORD 'pass'").await;
    let (sink, database) = (scene.store.sink(), scene.store.database());
    let server = scene.store.postgres.as_mut().unwrap();
    let (authority, port) = (server.require_tls().await.authority, server.port);
    let verified = format!("sslmode=verify-full&sslrootcert={}", authority.display());
    for (host, query, cause) in [
        ("localhost", "", None),
        ("localhost", "sslmode=require", None),
        ("localhost", verified.as_str(), None),
        ("127.0.0.1", verified.as_str(), Some("invalid peer certificate")),
        ("localhost", "sslmode=verify-full", Some("sslrootcert=FILE")),
        ("localhost", "sslmode=disable", Some("no encryption")),
    ] {
        let url = format!("postgres://app:pass@{host}:{port}/{database}?{query}");
        scene.project.edit(&sink, &url);
        scene.project.run("run --once").await.expect(cause.is_some().into(), cause.as_slice());
        scene.project.edit(&url, &sink);
    }
    assert_eq!(scene.store.transfers().await, scene.expected());
}
