//! Handlers: typed events, the sink's own transaction, and tables that undo themselves.

use crate::{
    conformance::Real,
    scene::{busy, busy_chain},
};
use counterfoil::{
    BoxError, Events, Failure, Pipeline, Shutdown, Sink,
    conformance::{self, Probe},
    evm::{Event, EventSet, EvmChain, Rpc},
    primitives::{Address, I256, U256},
    sinks::{
        clickhouse::{self, ClickHouse},
        postgres::{self, Postgres},
        sqlite::{self, Sqlite},
    },
    sol_types::sol,
};
use counterfoil_sim::{Chain, Node, SimLog, TOKEN, transfer};
use counterfoil_testkit::{Kind, Row, Store, seeded, transfer_rows};
use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

sol! {
    event Transfer(address indexed from, address indexed to, uint256 value);
    event Approval(address indexed owner, address indexed spender, uint256 value);
}

type Transfers = Events<Event<Transfer>>;

/// A handler in terms that both databases share: SQL for each event.
#[derive(Clone)]
struct Script<T> {
    setup: &'static str,
    declared: &'static [&'static str],
    statements: Statements<T>,
    /// The next height of each safe cursor that the rollback hook was given.
    hook_heights: Arc<Mutex<Vec<u64>>>,
}

impl<T: counterfoil::Located> Script<T> {
    fn new(
        setup: &'static str,
        declared: &'static [&'static str],
        statements: impl Fn(&T) -> Result<String, BoxError> + Send + Sync + 'static,
    ) -> Self {
        Self { setup, declared, statements: Arc::new(statements), hook_heights: Arc::default() }
    }

    fn sink(&self, store: &Store) -> Box<dyn Sink<Batch = Events<T>>> {
        let (statements, heights) = (self.statements.clone(), self.hook_heights.clone());
        if store.kind == Kind::Sqlite {
            let handler = sqlite::Handler::new(move |tx, events: &[T]| {
                events.iter().try_for_each(|event| Ok(tx.execute_batch(&statements(event)?)?))
            });
            let handler = handler.setup(self.setup).on_rollback(move |_, cursor| {
                heights.lock().unwrap().push(cursor.next_height);
                Ok(())
            });
            return Box::new(Sqlite::new(
                store.path(),
                self.declared.iter().fold(handler, |handler, table| handler.declare(table)),
            ));
        }
        let handler = postgres::Handler::new(move |tx, events: &[T]| {
            let statements = statements.clone();
            Box::pin(async move {
                for event in events {
                    tx.batch_execute(&statements(event)?).await?;
                }
                Ok(())
            })
        });
        let handler = handler.setup(self.setup).on_rollback(move |_, cursor| {
            heights.lock().unwrap().push(cursor.next_height);
            Box::pin(async { Ok(()) })
        });
        Box::new(
            Postgres::new(
                &store.sink(),
                self.declared.iter().fold(handler, |handler, table| handler.declare(table)),
            )
            .unwrap(),
        )
    }
}

async fn catch_up(node: &Node, sink: impl Sink<Batch = Transfers>) -> Result<(), Failure> {
    let source = Rpc::new(node.url()).unwrap().events::<Transfer>(&[TOKEN]);
    Pipeline::new("token", source, sink).once(true).run(Shutdown::new()).await
}

async fn a_handlers_sink_conforms(kind: Kind) {
    fn sql(store: &Store) -> Box<dyn Sink<Batch = Events<Probe>>> {
        let setup = "CREATE TABLE IF NOT EXISTS probes (height bigint, position bigint, value bigint, PRIMARY KEY (height, position))";
        let insert = |probe: &Probe| {
            Ok(format!(
                "INSERT INTO probes VALUES ({}, {}, {})",
                probe.position.height, probe.position.index, probe.value
            ))
        };
        Script::new(setup, &["probes"], insert).sink(store)
    }
    fn deleting(store: &Store) -> Box<dyn Sink<Batch = Events<Probe>>> {
        let handler = clickhouse::Handler::new(|client, probes: &[Probe]| {
            let row = |probe: &Probe| {
                format!("({}, {}, {})", probe.position.height, probe.position.index, probe.value)
            };
            let sql =
                format!("INSERT INTO probes VALUES {}", probes.iter().map(row).collect::<Vec<_>>().join(","));
            Box::pin(async move { Ok(client.query(&sql).execute().await?) })
        });
        let setup = "CREATE TABLE IF NOT EXISTS probes (height UInt64, position UInt64, value UInt32)
                     ENGINE = MergeTree ORDER BY height SETTINGS non_replicated_deduplication_window = 100";
        Box::new(ClickHouse::new(&store.sink(), handler.setup(setup).declare("probes", "height")).unwrap())
    }
    let open = if kind == Kind::ClickHouse { deleting } else { sql };
    conformance::check(Real(Store::start(kind).await, open)).await.unwrap();
}
on_sinks!(a_handlers_sink_conforms: sql);

const TANGLED_TABLES: &str = "
    CREATE TABLE IF NOT EXISTS accounts (id bigint PRIMARY KEY, rank bigint UNIQUE, total bigint NOT NULL, note text,
                                         twice bigint GENERATED ALWAYS AS (total * 2) STORED);
    CREATE TABLE IF NOT EXISTS items (owner bigint REFERENCES accounts ON DELETE CASCADE ON UPDATE CASCADE,
                                      slot bigint, weight double precision, PRIMARY KEY (owner, slot));
    CREATE TABLE IF NOT EXISTS counts (name text PRIMARY KEY, count bigint);";

/// Inserts, updates, deletes, changed keys, swapped unique values and cascades, all picked by the event.
fn tangle(event: &Event<Transfer>) -> Result<String, BoxError> {
    let [kind, a, b, ..] = event.transaction_hash.0;
    let (a, b, serial) = (a % 6, b % 6, event.block_number * 10 + event.log_index + 1);
    Ok(match kind % 8 {
        0 | 1 => format!(
            "INSERT INTO accounts (id, rank, total, note) VALUES ({a}, {serial}, 1, NULL) ON CONFLICT (id) DO UPDATE SET total = accounts.total + 1, note = 'it''s {serial}'"
        ),
        2 | 3 => format!(
            "INSERT INTO items SELECT id, {b}, {serial} / 3.0 FROM accounts WHERE id = {a} ON CONFLICT (owner, slot) DO UPDATE SET weight = excluded.weight"
        ),
        4 => format!("DELETE FROM accounts WHERE id = {a} AND total > 1"),
        5 => format!(
            "UPDATE accounts SET id = {b} WHERE id = {a} AND NOT EXISTS (SELECT 1 FROM accounts WHERE id = {b})"
        ),
        6 => format!(
            "UPDATE accounts SET rank = NULL WHERE rank = 0; UPDATE accounts SET rank = 0 WHERE id = {a}"
        ),
        _ => format!("DELETE FROM items WHERE slot = {b}"),
    })
}

/// A trigger of the user's own, whose effects must be undone once and not twice.
async fn count_account_changes(store: &Store) {
    let count =
        "INSERT INTO counts VALUES ('changes', 1) ON CONFLICT (name) DO UPDATE SET count = counts.count + 1";
    for statement in TANGLED_TABLES.split_terminator(';') {
        store.query(statement).await;
    }
    store.query(&match store.kind {
        Kind::Sqlite => format!("CREATE TRIGGER counting AFTER INSERT ON accounts BEGIN {count}; END"),
        _ => format!(
            "CREATE FUNCTION counting() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN {count}; RETURN NULL; END $$;
             CREATE TRIGGER counting AFTER INSERT ON accounts FOR EACH ROW EXECUTE FUNCTION counting()"
        ),
    })
    .await;
}

async fn tangled_rows(store: &Store) -> [Vec<Row>; 3] {
    [
        store.select("accounts", "id rank total note twice").await,
        store.select("items", "owner slot weight").await,
        store.select("counts", "name count").await,
    ]
}

/// The oracle is a clean run on a chain that is final throughout, where nothing is ever undone.
async fn g1_declared_tables_undo_updates_deletes_and_changed_keys(kind: Kind) {
    let (mut rng, script) = (seeded(), Script::new(TANGLED_TABLES, &["accounts", "items", "counts"], tangle));
    let mut chain = Chain::new(rng.u64(..)).mine(30, &busy()).clone();
    chain.finality_depth = Some(20);
    let (node, mut store) = (Node::start(chain).await.unwrap(), Store::start(kind).await);
    count_account_changes(&store).await;
    let mut seen = Vec::new();
    for _ in 0..12 {
        let depth = rng.u64(1..=20);
        node.change(|chain| _ = chain.orphan(depth).mine(depth + rng.u64(..6), &busy()));
        catch_up(&node, script.sink(&store)).await.unwrap();
        seen.push((node.chain(), tangled_rows(&store).await));
    }
    assert_eq!(script.hook_heights.lock().unwrap().len(), 11);
    let journal = if kind == Kind::Sqlite {
        "min(_counterfoil_height) FROM _counterfoil_undo_accounts"
    } else {
        "min(height) FROM _counterfoil_undo"
    };
    let oldest_image =
        store.query(&format!("SELECT coalesce((SELECT {journal}), 999999)")).await[0][0].parse().ok();
    assert!(oldest_image > node.chain().finalized_height(), "images of final blocks are dropped");

    for (mut chain, rows) in seen {
        store.clear().await;
        count_account_changes(&store).await;
        chain.mine_empty(1).finality_depth = Some(1);
        node.set_chain(chain);
        catch_up(&node, script.sink(&store)).await.unwrap();
        assert_eq!(rows, tangled_rows(&store).await);
        assert_eq!(store.query(&format!("SELECT {journal}")).await, [["NULL"]], "a backfill takes no images");
    }
}
on_sinks!(g1_declared_tables_undo_updates_deletes_and_changed_keys: Sqlite, Postgres);

#[tokio::test]
async fn g5_a_handler_follows_a_short_fork_of_a_node_that_calls_its_tip_final() {
    let mut chain = payments_of_one(100, 1);
    chain.finality_depth = Some(0);
    let node = Node::start(chain).await.unwrap();
    let store = Store::start(Kind::Sqlite).await;
    for _ in 0..2 {
        catch_up(&node, Script::new(BALANCES, &["balances"], credit).sink(&store)).await.unwrap();
        node.change(|chain| _ = chain.orphan(3).mine_empty(4));
    }
    assert_eq!(store.query("SELECT total FROM balances").await, [["97"]]);
}

const BALANCES: &str =
    "CREATE TABLE IF NOT EXISTS balances (account text PRIMARY KEY, total bigint NOT NULL)";

fn credit(event: &Event<Transfer>) -> Result<String, BoxError> {
    let Transfer { to, value, .. } = event.data;
    Ok(format!(
        "INSERT INTO balances (account, total) VALUES ('{to:#x}', {value}) ON CONFLICT (account) DO UPDATE SET total = balances.total + {value}"
    ))
}

fn payments_of_one(blocks: usize, each: usize) -> Chain {
    let mut chain = Chain::new(1);
    (0..blocks)
        .for_each(|_| _ = chain.mine_logs(vec![transfer(TOKEN, Address::ZERO, TOKEN, U256::ONE); each]));
    chain
}

async fn g2_report_17_a_handler_that_fails_leaves_neither_rows_nor_receipt(kind: Kind) {
    let (node, store) = (Node::start(payments_of_one(50, 10)).await.unwrap(), Store::start(kind).await);
    catch_up(&node, Script::new(BALANCES, &["balances"], credit).sink(&store)).await.unwrap();
    node.set_chain(payments_of_one(100, 10));
    let breakages: [fn() -> Result<String, BoxError>; 3] =
        [|| Err("out of luck".into()), || Ok("SELECT no_such_column".into()), || panic!("on purpose")];
    for (breakage, cause) in breakages.into_iter().zip(["out of luck", "no_such_column", "panicked"]) {
        let failing = move |event: &Event<Transfer>| {
            if (event.block_number, event.log_index) == (51, 9) { breakage() } else { credit(event) }
        };
        let failure = catch_up(&node, Script::new(BALANCES, &["balances"], failing).sink(&store))
            .await
            .unwrap_err()
            .to_string();
        assert!(failure.contains("the handler failed") && failure.contains(cause), "{failure}");
        assert_eq!(
            store.query("SELECT total, receipt FROM balances, _counterfoil_checkpoints").await,
            [["500", "50:9"]]
        );
    }
    catch_up(&node, Script::new(BALANCES, &["balances"], credit).sink(&store)).await.unwrap();
    assert_eq!(
        store.query("SELECT total, receipt FROM balances, _counterfoil_checkpoints").await,
        [["1000", "100:9"]]
    );
}
on_sinks!(g2_report_17_a_handler_that_fails_leaves_neither_rows_nor_receipt: Sqlite, Postgres);

#[tokio::test]
async fn g2_an_error_that_a_handler_swallows_still_fails_its_commit() {
    let (node, store) = (Node::start(busy_chain(5)).await.unwrap(), Store::start(Kind::Postgres).await);
    let handler = postgres::Handler::new(|tx, _: &[Event<Transfer>]| {
        Box::pin(async move {
            let _ = tx.batch_execute("SELECT 1 / 0").await;
            Ok(())
        })
    });
    catch_up(&node, Postgres::new(&store.sink(), handler).unwrap()).await.unwrap_err();
    assert_eq!(store.query("SELECT receipt FROM _counterfoil_checkpoints").await, [["NULL"]]);
}

async fn a_column_added_between_runs_does_not_break_undo(kind: Kind) {
    let (node, store) = (Node::start(payments_of_one(10, 1)).await.unwrap(), Store::start(kind).await);
    let script = Script::new(BALANCES, &["balances"], credit);
    catch_up(&node, script.sink(&store)).await.unwrap();
    store.query("ALTER TABLE balances ADD label text NOT NULL DEFAULT 'new'").await;
    node.change(|chain| _ = chain.orphan(3).mine_empty(3));
    catch_up(&node, script.sink(&store)).await.unwrap();
    assert_eq!(store.query("SELECT total, label FROM balances").await, [["7", "new"]]);
    assert_eq!(*script.hook_heights.lock().unwrap(), [8]);

    let project = crate::scene::project();
    project
        .run(&format!("rewind token --to 2 --yes --sink {}", store.sink()))
        .await
        .expect(1, &["cannot be rewound"]);
    project.succeed(&format!("reset token --yes --sink {}", store.sink())).await;
    catch_up(&node, script.sink(&store)).await.unwrap();
    assert_eq!(store.query("SELECT total FROM balances").await, [["7"]]);
}
on_sinks!(a_column_added_between_runs_does_not_break_undo: Sqlite, Postgres);

async fn a_declared_table_that_cannot_be_undone_is_refused(kind: Kind) {
    let (node, store) = (Node::start(busy_chain(5)).await.unwrap(), Store::start(kind).await);
    for (setup, cause) in [("CREATE TABLE balances (total bigint)", "no primary key"), ("", "no such table")]
    {
        let failure =
            catch_up(&node, Script::new(setup, &["balances"], credit).sink(&store)).await.unwrap_err();
        assert!(failure.to_string().contains(cause), "{failure}");
        assert!(store.try_query("SELECT * FROM balances").await.is_err());
    }
}
on_sinks!(a_declared_table_that_cannot_be_undone_is_refused: Sqlite, Postgres);

#[tokio::test]
async fn several_kinds_of_event_arrive_typed_and_in_order_and_misfits_are_kept_raw() {
    use counterfoil::sol_types::SolEvent;
    let payment = transfer(TOKEN, Address::ZERO, TOKEN, U256::from(7));
    let approval =
        SimLog { topics: [&[Approval::SIGNATURE_HASH], &payment.topics[1..]].concat(), ..payment.clone() };
    let logs = vec![approval.clone(), SimLog { data: vec![], ..payment.clone() }, payment, approval];
    let (node, store) =
        (Node::start(Chain::new(1).mine_logs(logs).clone()).await.unwrap(), Store::start(Kind::Sqlite).await);
    let set = EventSet::new()
        .with(&[TOKEN], |paid: Transfer| format!("paid {}", paid.value))
        .with(&[], |_: Approval| "approved".to_owned());
    let setup = "CREATE TABLE IF NOT EXISTS seen (place integer PRIMARY KEY, what text)";
    let script = Script::new(setup, &["seen"], |event: &Event<String>| {
        Ok(format!("INSERT INTO seen VALUES ({}, '{}')", event.log_index, event.data))
    });
    let source = Rpc::new(node.url()).unwrap().event_set(set);
    Pipeline::new("token", source, script.sink(&store)).once(true).run(Shutdown::new()).await.unwrap();
    assert_eq!(
        store.select("seen", "place what").await,
        [["0", "approved"], ["2", "paid 7"], ["3", "approved"]]
    );
    assert_eq!(store.select("_counterfoil_rejects", "block_number event_index").await, [["1", "1"]]);
}

/// Inserts signed credits into `credits`, and fails after the insert if it reaches `failing_height`.
fn crediting(failing_height: u64) -> clickhouse::Handler<Event<Transfer>> {
    clickhouse::Handler::new(move |client, events: &[Event<Transfer>]| {
        let row = |event: &Event<Transfer>| {
            format!(
                "({}, {}, '{:#x}', '{}', 1)",
                event.block_number, event.log_index, event.data.to, event.data.value
            )
        };
        let sql =
            format!("INSERT INTO credits VALUES {}", events.iter().map(row).collect::<Vec<_>>().join(","));
        let fails = events.iter().any(|event| event.block_number == failing_height);
        Box::pin(async move {
            client.query(&sql).execute().await?;
            if fails { Err("out of luck".into()) } else { Ok(()) }
        })
    })
}

const CREDITS: &str = "CREATE TABLE IF NOT EXISTS credits (height UInt64, place UInt64, account String, value Int256, sign Int8)";

pub fn credit_totals(chain: &Chain) -> Vec<Row> {
    let mut totals = BTreeMap::<String, I256>::new();
    transfer_rows(chain)
        .iter()
        .for_each(|row| *totals.entry(row[7].clone()).or_default() += row[8].parse::<I256>().unwrap());
    totals.into_iter().map(|(account, total)| vec![account, total.to_string()]).collect()
}

#[tokio::test]
async fn on_clickhouse_the_hook_gets_the_safe_cursor_and_a_helper_that_views_can_follow() {
    let (node, store) = (Node::start(busy_chain(20)).await.unwrap(), Store::start(Kind::ClickHouse).await);
    let heights = Arc::new(Mutex::new(Vec::new()));
    let run = async |failing_height| {
        let heights = heights.clone();
        let handler = crediting(failing_height)
            .setup(&format!("{CREDITS} ENGINE = CollapsingMergeTree(sign) ORDER BY (height, place) SETTINGS non_replicated_deduplication_window = 100"))
            .setup("CREATE MATERIALIZED VIEW IF NOT EXISTS totals ENGINE = SummingMergeTree ORDER BY account AS SELECT account, sum(value * sign) AS total FROM credits GROUP BY account")
            .on_rollback(move |rollback| {
                heights.lock().unwrap().push(rollback.safe_cursor().next_height);
                Box::pin(async move { Ok(rollback.remove_rows_above("credits", "height").await?) })
            });
        catch_up(&node, ClickHouse::new(&store.sink(), handler).unwrap()).await
    };
    let totals = async || {
        store.query("SELECT account, sum(total) AS sum FROM totals GROUP BY account HAVING sum != 0 ORDER BY account").await
    };
    let (a, b) = (node.chain(), node.chain().orphan(5).mine(5, &busy()).clone());
    for chain in [&a, &b, &a, &b] {
        node.set_chain(chain.clone());
        run(0).await.unwrap();
        assert_eq!(totals().await, credit_totals(chain));
    }
    assert_eq!(*heights.lock().unwrap(), [21, 16, 21, 16, 21, 16], "at each restart, and at each fork");
    node.change(|chain| _ = chain.mine(1, &busy()));
    assert!(run(21).await.unwrap_err().to_string().contains("out of luck"));
    assert_eq!(totals().await, credit_totals(&b));
}

#[tokio::test]
async fn on_clickhouse_a_set_up_that_cannot_be_undone_is_refused() {
    let (node, mut store) = (Node::start(busy_chain(5)).await.unwrap(), Store::start(Kind::ClickHouse).await);
    let view = "CREATE MATERIALIZED VIEW totals ENGINE = SummingMergeTree ORDER BY account AS SELECT account, sum(value) AS total FROM credits GROUP BY account";
    for (engine, view, column, cause) in [
        ("MergeTree ORDER BY height", "SELECT 1", "block", "no column `block`"),
        ("ReplacingMergeTree ORDER BY account", "SELECT 1", "height", "its engine is ReplacingMergeTree"),
        ("Log", "SELECT 1", "height", "its engine is Log"),
        ("MergeTree ORDER BY height", view, "height", "would keep what deleted rows gave it"),
        ("CollapsingMergeTree(sign) ORDER BY (height, place)", view, "height", "ignores `sign`"),
    ] {
        store.clear().await;
        let handler = crediting(0)
            .setup(&format!("{CREDITS} ENGINE = {engine}"))
            .setup(view)
            .declare("credits", column);
        let failure = catch_up(&node, ClickHouse::new(&store.sink(), handler).unwrap()).await.unwrap_err();
        assert!(failure.to_string().contains(cause), "{failure}");
        assert_eq!(store.query("SELECT count() FROM credits").await, [["0"]]);
    }
}

type Statements<T> = Arc<dyn Fn(&T) -> Result<String, BoxError> + Send + Sync>;
