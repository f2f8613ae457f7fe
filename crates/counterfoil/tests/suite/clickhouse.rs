//! What is particular to ClickHouse. Merges are stopped and deduplication is on, which is the worst case,
//! and a user's materialized view must stay right throughout.

use crate::{
    handlers::credit_totals,
    scene::{Scene, busy_chain},
};
use counterfoil_testkit::{Certificates, HttpProxy, Kind, Passage, eventually};
use serde_json::json;
use std::sync::{Arc, Mutex};

const ROWS: &str = "_ledger_transfers\" FORMAT RowBinary";
const RECEIPT: &str = "_checkpoints\" FORMAT TabSeparated";
const CANCEL: &str = "_ledger_transfers\" (\"block_number\"";

struct Proxied {
    scene: Scene,
    proxy: HttpProxy,
}

impl Proxied {
    async fn new(blocks: u64) -> Self {
        let scene = Scene::new(Kind::ClickHouse, busy_chain(blocks)).await;
        let port = scene.store.clickhouse.as_ref().unwrap().port;
        let proxy = HttpProxy::start(port).await;
        scene.project.edit(&format!(":{port}/"), &format!(":{}/", proxy.port));
        Self { scene, proxy }
    }

    /// With the tables made, the view attached, and no row stored yet.
    async fn with_view() -> Self {
        let this = Self::new(0).await;
        this.scene.catch_up().await;
        for sql in [
            "CREATE TABLE totals (account String, total Int256) ENGINE = SummingMergeTree ORDER BY account",
            "CREATE MATERIALIZED VIEW to_totals TO totals AS SELECT `to` AS account, sum(toInt256(value) * _sign) AS total
             FROM _counterfoil_ledger_transfers GROUP BY account",
            "ALTER TABLE totals MODIFY SETTING non_replicated_deduplication_window = 100",
            "ALTER TABLE _counterfoil_ledger_transfers MODIFY SETTING non_replicated_deduplication_window = 100",
            "SYSTEM STOP MERGES _counterfoil_ledger_transfers",
            "SYSTEM STOP MERGES _counterfoil_checkpoints",
        ] {
            this.scene.store.query(sql).await;
        }
        this.scene.mine(20);
        this
    }

    /// Does `passage` to the next request that holds `mark`.
    fn once(&self, mark: &'static str, passage: Passage) {
        let mut passage = Some(passage);
        self.proxy.rule(move |sql| passage.take_if(|_| sql.contains(mark)).unwrap_or(Passage::Pass));
    }

    /// Runs until a request that holds `mark` is on its way, and kills the writer there.
    async fn kill_at(&self, mark: &'static str) {
        let held = self.proxy.held();
        self.once(mark, Passage::Hold);
        let _killed = self.scene.project.spawn("run");
        eventually(async || (self.proxy.held() > held).then_some(()).ok_or("nothing is held".into())).await;
    }

    async fn expect_chain(&self) {
        assert_eq!(self.scene.store.transfers().await, self.scene.expected());
        let totals =
            "SELECT account, sum(total) AS sum FROM totals GROUP BY account HAVING sum != 0 ORDER BY account";
        assert_eq!(self.scene.store.query(totals).await, credit_totals(&self.scene.node.chain()));
    }

    async fn recover(&self) {
        self.scene.project.succeed("run --once").await;
        self.expect_chain().await;
    }
}

#[tokio::test]
async fn g2_a_kill_between_rows_and_receipt_shows_nothing_even_in_the_first_batch() {
    let this = Proxied::with_view().await;
    for _first_and_then_a_later_batch in 0..2 {
        let before = this.scene.store.transfers().await;
        this.kill_at(RECEIPT).await;
        assert_eq!(this.scene.store.transfers().await, before);
        this.scene.fork(2, 2);
        this.recover().await;
        this.scene.mine(5);
    }
}

#[tokio::test]
async fn g1_report_32_a_lost_reply_doubles_nothing() {
    let this = Proxied::with_view().await;
    for mark in [ROWS, RECEIPT] {
        this.scene.mine(3);
        this.once(mark, Passage::LoseReply);
        this.recover().await;
    }
    let _running = this.scene.follow().await;
    this.once(CANCEL, Passage::LoseReply);
    this.scene.fork(3, 3);
    this.scene.caught_up().await;
    this.expect_chain().await;
}

#[tokio::test]
async fn g3_report_32_a_then_b_then_a_again_with_deduplication_on() {
    let this = Proxied::with_view().await;
    let _running = this.scene.follow().await;
    let a = this.scene.node.chain();
    this.scene.fork(3, 3);
    let b = this.scene.node.chain();
    for chain in [&b, &a, &b, &a] {
        this.scene.node.set_chain(chain.clone());
        this.scene.caught_up().await;
        this.expect_chain().await;
    }
    this.scene.store.query("SYSTEM START MERGES _counterfoil_ledger_transfers").await;
    this.scene.store.query("OPTIMIZE TABLE _counterfoil_ledger_transfers FINAL").await;
    this.expect_chain().await;
}

#[tokio::test]
async fn g8_requests_that_land_after_their_writer_has_died_change_nothing() {
    let this = Proxied::with_view().await;
    this.kill_at(ROWS).await;
    this.kill_at(RECEIPT).await;
    this.kill_at(CANCEL).await;
    this.kill_at("ADD CONSTRAINT").await;
    this.scene.fork(2, 6);
    this.recover().await;
    let answers = this.proxy.release().await;
    assert!(answers[..3].iter().all(|answer| answer.contains("VIOLATED_CONSTRAINT")), "{answers:?}");
    this.expect_chain().await;
    this.scene.mine(2);
    this.recover().await;
}

#[tokio::test]
async fn g8_a_start_waits_for_an_insert_that_the_server_has_already_begun() {
    let this = Proxied::with_view().await;
    let store = &this.scene.store;
    let slow = "CREATE MATERIALIZED VIEW slow ENGINE = Null AS SELECT sleep(3) + sleep(2.9) AS wait, sum(_sign) AS signs \
                FROM _counterfoil_ledger_transfers SETTINGS function_sleep_max_microseconds_per_block = 9000000";
    store.query(slow).await;
    this.kill_at(ROWS).await;
    this.scene.fork(20, 20);
    let inserting = "SELECT 1 FROM system.processes WHERE query LIKE 'INSERT%'";
    tokio::join!(this.proxy.release(), async {
        eventually(async || store.query(inserting).await.pop().ok_or("the insert has not begun".into()))
            .await;
        store.query("DROP VIEW slow").await;
        this.scene.project.succeed("run --once").await;
    });
    this.expect_chain().await;
}

#[tokio::test]
async fn g2_report_33_a_rewind_that_is_killed_half_way_resumes_at_its_height() {
    let this = Proxied::with_view().await;
    this.scene.node.change(|chain| _ = chain.orphan(10));
    this.recover().await;
    this.scene.mine(10);
    this.recover().await;
    let mut cancels = 0;
    this.proxy.rule(move |sql| {
        cancels += usize::from(sql.contains(CANCEL));
        // The first is the repair that every start makes.
        if sql.contains(CANCEL) && cancels == 2 { Passage::Hold } else { Passage::Pass }
    });
    let rewinding = this.scene.project.spawn("rewind token --to 15 --yes");
    eventually(async || (this.proxy.held() == 1).then_some(()).ok_or("nothing is held".into())).await;
    drop(rewinding);
    assert_eq!(this.scene.store.query("SELECT max(block_number) FROM transfers").await, [["15"]]);
    this.scene.node.change(|chain| _ = chain.orphan(5));
    for _ in 0..2 {
        assert!(this.scene.catch_up().await.contains("resuming from 15:"));
        this.expect_chain().await;
    }
    this.scene.project.succeed("reset token --yes").await;
    this.recover().await;
}

#[tokio::test]
async fn a_view_that_ignores_the_sign_is_refused_at_the_start() {
    let this = Proxied::with_view().await;
    let naive = "CREATE MATERIALIZED VIEW naive ENGINE = Memory AS SELECT count() AS rows FROM _counterfoil_ledger_transfers";
    this.scene.store.query(naive).await;
    this.scene.project.run("run --once").await.expect(1, &["`naive` ignores `_sign`"]);
}

/// The embedded engine has no users, so these are a server's own words, sent by the proxy.
#[tokio::test]
async fn a_wrong_password_or_a_missing_privilege_is_a_clear_error() {
    let this = Proxied::new(5).await;
    this.scene.project.edit("default@", "app:s3cret@");
    for (mark, said, cure) in [
        (
            "",
            "Code: 516. DB::Exception: app: Authentication failed: password is incorrect, or there is no user with such name. (AUTHENTICATION_FAILED)",
            "Check the user and the password",
        ),
        (
            "CREATE",
            "Code: 497. DB::Exception: app: Not enough privileges. (ACCESS_DENIED)",
            "Grant this user",
        ),
    ] {
        this.proxy.rule(move |sql| {
            if sql.starts_with(mark) { Passage::Answer(403, said.into()) } else { Passage::Pass }
        });
        assert!(!this.scene.project.run("run --once").await.expect(1, &[cure]).stderr.contains("s3cret"));
        assert_eq!(this.scene.store.query("SHOW TABLES").await.len(), 0);
    }
}

/// The embedded engine has no Keeper. So it checks the syntax of each statement as sent, and then runs it
/// with the replication taken out.
#[tokio::test]
async fn on_a_cluster_every_table_is_replicated() {
    let this = Proxied::new(20).await;
    this.scene.project.edit(
        &format!("{}\"", this.scene.store.database()),
        &format!("{}?cluster=pair\"", this.scene.store.database()),
    );
    this.scene.project.run("run --once").await.expect(1, &["`pair` has 0 shards"]);
    let sent = Arc::new(Mutex::new(Vec::new()));
    let record = sent.clone();
    this.proxy.rule(move |sql| {
        let local = sql
            .replace(" ON CLUSTER \"pair\"", "")
            .replace("= Replicated", "= ")
            .replace("clusterAllReplicas('pair', system.processes)", "system.processes");
        let local = local.replace("uniqExact(shard_num)", "toUInt64(1) + count()");
        record.lock().unwrap().push(sql.to_owned());
        if local == sql { Passage::Pass } else { Passage::Rewrite(local) }
    });
    this.scene.catch_up().await;
    this.scene.fork(3, 4);
    this.scene.catch_up().await;
    this.scene.project.succeed("reset token --yes").await;
    let definitions: Vec<_> = sent
        .lock()
        .unwrap()
        .iter()
        .filter(|sql| sql.starts_with("CREATE") || sql.starts_with("DROP"))
        .cloned()
        .collect();
    assert_eq!(definitions.len(), 7);
    for sql in definitions {
        assert!(
            sql.contains(" ON CLUSTER ")
                && (!sql.starts_with("CREATE TABLE") || sql.contains("ENGINE = Replicated")),
            "{sql}"
        );
        this.scene.store.query(&format!("EXPLAIN AST {sql}")).await;
    }
}

#[tokio::test]
async fn tls_is_verified() {
    let scene = Scene::new(Kind::ClickHouse, busy_chain(5)).await;
    let certificates = Certificates::new(&scene.project.path(""));
    let front =
        counterfoil_testkit::TlsProxy::start(scene.store.clickhouse.as_ref().unwrap().port, &certificates)
            .await;
    let url = format!("clickhouse://default@localhost:{}/{}?secure=true", front.port, scene.store.database());
    scene.project.edit(&scene.store.sink(), &url);
    scene.project.run("run --once").await.expect(1, &["invalid peer certificate", "sslrootcert=FILE"]);
    scene.project.edit("secure=true", &format!("sslrootcert={}", certificates.authority.display()));
    let _running = scene.follow().await;
    scene.project.health("token", json!({"ok": true})).await;
}
