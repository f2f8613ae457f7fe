//! ABIs, `init`, and the config's schema.

use crate::scene::{Scene, busy_chain, project};
use counterfoil::{
    primitives::{Address, B256, U256, keccak256},
    sol_types::SolValue,
};
use counterfoil_sim::{Chain, Node, SimLog, TOKEN, TRANSFER_SIGNATURE};
use counterfoil_testkit::{Kind, Project, judge, repository};
use serde_json::{Value, json};

fn count(project: &Project, database: &str, table: &str) -> i64 {
    let connection = counterfoil::sinks::sqlite::rusqlite::Connection::open(project.path(database)).unwrap();
    connection.query_row(&format!("SELECT count(*) FROM \"{table}\""), [], |row| row.get(0)).unwrap()
}

#[tokio::test]
async fn report_22_overloads_all_decode_under_names_that_do_not_depend_on_order() {
    let (paused, moved) = (keccak256("ActionPaused(string,bool)"), keccak256("Moved(address,uint256)"));
    let logs = vec![
        SimLog::new(TOKEN, vec![paused], ("Seize", true).abi_encode_params()),
        SimLog::new(
            TOKEN,
            vec![keccak256("ActionPaused(address,string,bool)")],
            (TOKEN, "Mint", true).abi_encode_params(),
        ),
        SimLog::new(TOKEN, vec![moved, TOKEN.into_word()], U256::ONE.abi_encode()),
        SimLog::new(TOKEN, vec![moved, TOKEN.into_word(), B256::ZERO], Vec::new()),
    ];
    let node = Node::start(Chain::new(1).mine_logs(logs).clone()).await.unwrap();
    let mut abi = vec![
        "event ActionPaused(string action, bool pauseState)",
        "event ActionPaused(address cToken, string action, bool pauseState)",
        "event Moved(address indexed who, uint256 amount)",
        "event Moved(address indexed who, uint256 indexed id)",
    ];
    for _ in 0..2 {
        let project = project();
        abi.reverse();
        project.write("pool.json", json!(abi).to_string());
        project.succeed(&format!("init --rpc {} --address {TOKEN} --abi pool.json", node.url())).await;
        project.succeed("run --once").await;
        let tables = [
            "action_paused_string_bool",
            "action_paused_address_string_bool",
            "moved_address_uint256_indexed_0",
            "moved_address_uint256_indexed_0_1",
        ];
        assert_eq!(tables.map(|table| count(&project, "pool.db", table)), [1; 4]);
        assert_eq!(count(&project, "pool.db", "_counterfoil_rejects"), 0);

        project.edit("ActionPaused(string action, bool pauseState)", "ActionPaused( string,bool )");
        project.succeed("run --once").await;
        project.edit("ActionPaused( string,bool )", "ActionPaused");
        project.run("run").await.expect(
            2,
            &[
                "several events",
                "ActionPaused(string action, bool pauseState)",
                "ActionPaused(address cToken,",
            ],
        );
    }
}

#[tokio::test]
async fn report_24_an_anonymous_event_decodes_when_bound_to_an_address() {
    let (words, data) = ([1, 2, 3, 4].map(B256::with_last_byte), U256::from(9).abi_encode());
    let mut known = words;
    known[0] = keccak256("Other(uint256,uint256,uint256,uint256)");
    let logs = vec![
        SimLog::new(TOKEN, Vec::new(), Vec::new()),
        SimLog::new(TOKEN, words.into(), data.clone()),
        SimLog::new(Address::ZERO, words.into(), data.clone()),
        SimLog::new(TOKEN, words.into(), Vec::new()),
        SimLog::new(TOKEN, known.into(), data),
    ];
    let scene = Scene::new(Kind::Sqlite, Chain::new(1).mine_logs(logs).clone()).await;
    scene.project.write(
        "Note.sol",
        "event Note(uint indexed a, uint indexed b, uint indexed c, uint indexed d, uint e) anonymous;\n\
         event Other(uint indexed a, uint indexed b, uint indexed c, uint d);",
    );
    scene.project.edit(&format!("\"{TRANSFER_SIGNATURE}\""), "\"Note\"\nabi = \"Note.sol\"");
    scene.project.succeed("run --once").await;
    assert_eq!(
        scene.store.select("transfers", "log_index a b c d e").await,
        [["1", "1", "2", "3", "4", "9"]]
    );
    assert_eq!(scene.status().await["rejects"], 0);
    scene.project.edit("address = ", "# address = ");
    scene.project.run("run").await.expect(2, &["anonymous", "Add its `address`"]);
}

#[tokio::test]
async fn init_writes_a_working_config_for_each_standard_with_queries_that_run_and_overwrites_nothing() {
    let node = Node::start(busy_chain(20)).await.unwrap();
    for (standard, database) in [("ERC-20", "token.db"), ("erc721", "collection.db"), ("erc1155", "items.db")]
    {
        let (project, init) = (
            project(),
            format!("init --rpc {}/v2/s3cretkey --address {TOKEN} --standard {standard}", node.url()),
        );
        let said = project.succeed(&init).await.stdout;
        let config = std::fs::read_to_string(project.path("counterfoil.toml")).unwrap();
        assert!(!config.contains("s3cretkey") && !said.contains("s3cretkey") && config.contains("\n# "));
        project.succeed("run --once").await;
        let connection =
            counterfoil::sinks::sqlite::rusqlite::Connection::open(project.path(database)).unwrap();
        let queries = said.lines().filter(|line| line.contains("SELECT"));
        let found =
            Vec::from_iter(queries.map(|query| connection.prepare(query).unwrap().exists([]).unwrap()));
        assert!(found.len() >= 2 && (standard != "ERC-20" || found == [true; 3]), "{said}");

        project.run(&init).await.expect(1, &["already exists"]);
        project.write(".env", "MINE=1");
        assert!(
            project.succeed(&format!("{init} --config other.toml")).await.stdout.contains("left as it is")
        );
        assert_eq!(
            [".env", "counterfoil.toml"].map(|file| std::fs::read_to_string(project.path(file)).unwrap()),
            ["MINE=1", &config]
        );
    }
    project().run("init --standard erc20").await.expect(2, &["--address"]);
}

#[tokio::test]
async fn init_asks_on_a_terminal_until_it_has_good_answers() {
    let (project, mut python) = (project(), std::process::Command::new("python3"));
    project.write("answers", format!("0xnope\n{TOKEN}\nerc20\n\n"));
    python.args([
        "-c",
        "import pty, sys; pty.spawn(sys.argv[1:])",
        env!("CARGO_BIN_EXE_counterfoil"),
        "init",
    ]);
    let said = python
        .current_dir(project.path(""))
        .stdin(std::fs::File::open(project.path("answers")).unwrap())
        .output()
        .unwrap()
        .stdout;
    let said = String::from_utf8(said).unwrap();
    assert!(said.contains("is not an address") && said.contains("Wrote counterfoil.toml"), "{said}");
}

/// Each example, and each whole config in the manual.
fn shown_configs() -> Vec<String> {
    let files =
        |folder: &str| repository().join(folder).read_dir().unwrap().map(|entry| entry.unwrap().path());
    let read = |path| std::fs::read_to_string(path).ok();
    let pages = Vec::from_iter(files("docs").chain([repository().join("README.md")]).filter_map(read));
    let blocks = pages
        .iter()
        .flat_map(|page| page.split("```toml\n").skip(1))
        .map(|block| block.split("```").next().unwrap().to_owned());
    blocks
        .filter(|block| !block.contains("[dependencies]"))
        .chain(files("examples").filter_map(read))
        .collect()
}

#[tokio::test]
async fn every_config_that_the_manual_shows_is_taken_by_the_command_and_by_the_schema() {
    let (mut project, configs) = (project(), shown_configs());
    let url = "http://127.0.0.1:1";
    let variables = [
        ("ETH_RPC_URL", url),
        ("BASE_RPC_URL", url),
        ("BACKUP_RPC_URL", url),
        ("PORTAL_URL", url),
        ("SINK", "sqlite:a.db"),
        ("OBSERVER", "127.0.0.1:1"),
        ("MARKETPLACE", "SPNWZ5V2TPWGQGVDR6T7B6RQ4XMGZ4PXTEE0VQ0S.marketplace-v4"),
        ("HOOK_SECRET", counterfoil_testkit::Receiver::SECRET),
    ];
    for config in &configs {
        let names = config
            .split("${")
            .skip(1)
            .map(|rest| rest.split('}').next().unwrap())
            .chain(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"]);
        let value = |name| variables.iter().find(|(known, _)| *known == name).map_or("x", |(_, value)| value);
        project.environment = names.map(|name| (name.into(), value(name).into())).collect();
        project.write("counterfoil.toml", config);
        // This checks the whole config, and then finds no such pipeline before it has reached any server.
        project
            .run("reset no-such-pipeline")
            .await
            .expect(2, &["the config has no pipeline `no-such-pipeline`"]);
    }
    let schema = project.succeed("schema").await.json();
    let verdicts = judge("configs", &json!({"schema": schema, "configs": configs}));
    assert!(configs.len() > 8 && verdicts.as_array().unwrap().iter().all(Value::is_null), "{verdicts}");
}

#[tokio::test]
async fn the_schema_has_the_same_keys_as_the_parser() {
    let project = project();
    let schema = project.succeed("schema").await.json();
    let (chain, table) = (&schema["$defs"]["chain"]["properties"], &schema["$defs"]["table"]["properties"]);
    let sections = [
        ("", &schema),
        ("[chains.a]", &schema["$defs"]["chain"]),
        ("[chains.a.index]", &chain["index"]["anyOf"][1]),
        ("[chains.a.rpc]", &chain["rpc"]["anyOf"][1]),
        ("[chains.a.upstream]", &chain["upstream"]["anyOf"][1]),
        ("[chains.a.portal]", &chain["portal"]["anyOf"][1]),
        ("[chains.a.observer]", &chain["observer"]["anyOf"][1]),
        ("[pipelines.a]", &schema["$defs"]["pipeline"]),
        ("[pipelines.a.tables.b]", &schema["$defs"]["table"]),
        ("[pipelines.a.tables.b.address]", &table["address"]["anyOf"][1]),
        ("[pipelines.a.sums.b]", &schema["$defs"]["sum"]),
        ("[[pipelines.a.sums.b.terms]]", &schema["$defs"]["term"]),
        ("[pipelines.a.latest.b]", &schema["$defs"]["latest"]),
        ("[[pipelines.a.notify]]", &schema["$defs"]["hook"]),
    ];
    for (section, described) in sections {
        project.write("counterfoil.toml", format!("{section}\nzzz = 1"));
        let said = project.run("status").await.expect(2, &["unknown key `zzz`"]).stderr;
        let mut keys = Vec::from_iter(said.lines().next().unwrap().split('`').skip(3).step_by(2));
        keys.sort();
        assert_eq!(keys, Vec::from_iter(described["properties"].as_object().unwrap().keys()), "{section}");
    }
}
