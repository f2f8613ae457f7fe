//! Mistakes in a config, and configs as people save them.

use crate::scene::{Scene, busy_chain, project};
use counterfoil_sim::Reply;
use counterfoil_testkit::Kind;
use serde_json::json;

const GOOD: &str = r#"[chains.main]
kind = "evm"
rpc = "https://node.example/v2/s3cretkey"

[pipelines.token]
chain = "main"

[pipelines.token.tables.transfers]
address = "0xA0b86991c6218b36c1d19D4a2e9Eb0cE3606eB48"
event = "Transfer(address indexed from, address indexed to, uint256 value)"
"#;

#[tokio::test]
async fn a_mistake_exits_2_with_its_line_and_its_cure_and_makes_nothing() {
    let project = project();
    let long = "x".repeat(63);
    let (long_table, long_column) = (format!("tables.{long}_a"), format!("uint256 {long}_a"));
    let add = |lines: &str| format!("value)\"\n{lines}");
    let sum = |term: &str| {
        add(&format!(
            "[pipelines.token.sums.s]\nkeys = [\"k\"]\nterms = [\n{{ table = \"transfers\", {term} }}]"
        ))
    };
    let child = |name: &str, factory: &str, column: &str| {
        format!(
            "[pipelines.token.tables.{name}]\naddress = {{ table = \"{factory}\", column = \"{column}\" }}\nevent = \"A(address a)\"\n"
        )
    };
    let with = |line: &str| format!("chain = \"main\"\n{line}");
    for (old, new, line, cure) in [
        ("address =", "adress =", 9, "Did you mean `address`?"),
        ("rpc =", "RPC =", 3, "Did you mean `rpc`?"),
        ("eB48", "eB4", 9, "40 hex digits"),
        ("0xA0b8", "0xa0b8", 9, "wrong checksum"),
        ("\"0xA0b86991c6218b36c1d19D4a2e9Eb0cE3606eB48\"", "[]", 9, "leave the key out"),
        ("\"0xA0b86991c6218b36c1d19D4a2e9Eb0cE3606eB48\"", "[\n\"0xnope\"]", 10, "not an address"),
        ("uint256 value)", "uint256 value", 10, "Write it like"),
        ("uint256", "uint257", 10, "not an ABI type"),
        ("v2/s3cretkey", "s3cretkey/${NO_SUCH_VARIABLE}", 3, "NO_SUCH_VARIABLE is not set. Export it"),
        ("s3cretkey\"", "s3cretkey", 3, "string"),
        ("https://", "", 3, "must start with http"),
        ("\"evm\"", "\"solana\"", 2, "the kind must be"),
        ("chain = \"main\"", "chain = \"mainnet\"", 6, "the config has `main`"),
        ("chain = \"main\"", "", 5, "missing key `chain`"),
        ("chain = \"main\"", &with("start_height = -1"), 7, "0 or more"),
        ("chain = \"main\"", &with("end_height = 1\nstart_height = 2"), 7, "below the start"),
        ("chain = \"main\"", &with("sink = \"mysql://u:s3cretkey@h/d\""), 7, "Write sqlite:FILE"),
        ("chain = \"main\"", &with("sink = \"postgres://u:s3cretkey/x@h/d\""), 7, "percent-encoded"),
        ("chain = \"main\"", &with("schema = \"a\""), 7, "only a PostgreSQL sink"),
        ("[chains.main]", "listen = \"0.0.0.0:3800\"\n[chains.main]", 1, "`token`"),
        ("tables.transfers", "tables.\"a;b\"", 8, "Use letters"),
        ("tables.transfers", "tables._counterfoil_rejects", 8, "bookkeeping"),
        ("value)\"", &add("where = { too = 1 }"), 11, "has no column `too`; it has block_number"),
        ("value)\"", &add("where = { to = \"0x12\" }"), 11, "not an address"),
        ("value)\"", &add("where = { value = -1 }"), 11, "unsigned"),
        ("value)\"", &add("rename = { to = \"from\" }"), 11, "is taken"),
        ("value)\"", &add("indexes = [[\"to\"],\n[\"nope\"]]"), 12, "has no column `nope`"),
        ("value)\"", &add("abi = \"missing.json\""), 11, "cannot read missing.json"),
        ("value)\"", &add("start_height = \"03/04/2024\""), 11, "could mean two"),
        ("value)\"", &add("start_height = 2999-01-01"), 11, "in the future"),
        ("value)\"", &sum("by = [\"to\"], add = \"from\""), 14, "cannot be summed"),
        ("value)\"", &sum("by = [\"to\"], add = \"amount\""), 14, "has no column `amount`"),
        ("value)\"", &sum("by = [\"day(value)\"], add = 1"), 14, "not a time"),
        ("value)\"", &sum("by = [\"to\", \"from\"], add = 1"), 14, "one column for each"),
        ("value)\"", &sum("by = [\"to\"]"), 14, "either `add` or `subtract`"),
        (
            "value)\"",
            &add("[pipelines.token.latest.l]\ntable = \"nope\"\nkeys = [\"to\"]"),
            12,
            "no table of events called `nope`",
        ),
        (
            "value)\"",
            &add("[pipelines.token.latest.TRANSFERS]\ntable = \"transfers\"\nkeys = [\"to\"]"),
            11,
            "one owner",
        ),
        ("value)\"", &add(&(child("a", "b", "a") + &child("b", "a", "a"))), 12, "a cycle"),
        ("value)\"", &add(&child("a", "a", "a")), 12, "a cycle"),
        ("value)\"", &add(&child("a", "transfers", "value")), 12, "does not hold addresses"),
        ("[chains.main]", "cors = \"app.example\"\n[chains.main]", 1, "a scheme and a host"),
        // Field report 16.
        ("value)\"", &add(&format!("rename = {{ to = \"{long}_a\" }}")), 11, "longer than 63 bytes"),
        (
            "value)\"",
            &add(&format!("[pipelines.token.latest.{long}_a]\ntable = \"transfers\"\nkeys = [\"to\"]")),
            11,
            "longer than 63 bytes",
        ),
        ("tables.transfers", &long_table, 8, "longer than 63 bytes"),
        ("uint256 value", &long_column, 10, "longer than 63 bytes"),
        ("value)\"", "value)\"\n[pipelines.token.tables.Transfers]\nevent = \"A()\"", 8, "one owner"),
    ] {
        project.write("counterfoil.toml", GOOD.replace(old, new));
        let stderr = project.run("run").await.expect(2, &[&format!("counterfoil.toml:{line}:"), cure]).stderr;
        assert!(!stderr.contains("s3cretkey"), "{stderr}");
        assert_eq!(project.path("").read_dir().unwrap().count(), 1);
    }
    project.run("run --config missing.toml").await.expect(2, &["cannot read missing.toml"]);
}

#[tokio::test]
async fn a_config_as_people_save_it_means_the_same() {
    let scene = Scene::new(Kind::Sqlite, busy_chain(10)).await;
    std::fs::create_dir(scene.project.path("elsewhere")).unwrap();
    let config = GOOD
        .replace("https://node.example/v2/s3cretkey", " ${NODE}/${KEY} ")
        .replace("\"evm\"", "\"EVM\"\nstart_height = \"${FIRST}\"")
        .replace("0xA0b86991c6218b36c1d19D4a2e9Eb0cE3606eB48", " 0XA0B86991C6218B36C1D19D4A2E9EB0CE3606EB48 ")
        .replace('\n', "\r\n");
    scene.project.write("elsewhere/my.toml", format!("\u{feff}{config}"));
    scene.project.write(
        "elsewhere/.env",
        format!("\u{feff}NODE={}\r\n# note\r\nexport KEY='a'\r\nFIRST=0\r\n", scene.node.url()),
    );
    scene.project.succeed("run --once --config elsewhere/my.toml").await;
    std::fs::rename(scene.project.path("elsewhere/token.db"), scene.store.path()).unwrap();
    assert_eq!(scene.store.transfers().await, scene.expected());
}

#[tokio::test]
async fn a_key_in_the_url_reaches_no_log_and_no_page() {
    let scene = Scene::new(Kind::Sqlite, busy_chain(10)).await;
    let url = scene.node.url().replace("//", "//user:s3cretpass@") + "/v2/s3cretkey?token=s3cretquery";
    scene.project.edit(scene.node.url(), &url);
    let running = scene.follow().await;
    scene.node.intercept(|_, _| {
        Some(Reply::Http(401, "the keys s3cretkey, s3cretquery and s3cretpass are revoked".into()))
    });
    let health = scene.project.health("token", json!({"state": "retrying"})).await;
    let log = running.stop().await.stderr;
    let refused = scene.project.run("run").await.expect(1, &["HTTP 401", "Check the RPC URL"]).stderr;
    assert!(!format!("{health}{log}{refused}").contains("s3cret"), "{health}{log}{refused}");
}
