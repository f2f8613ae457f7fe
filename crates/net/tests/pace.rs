//! The pace against meters of many shapes, on a virtual clock.

use counterfoil_net::{Load, Pace};
use parking_lot::Mutex;
use std::time::Duration;
use tokio::time::{Instant, sleep};

/// Makes about `calls` calls on four lanes, of which two send batches of cheap calls. `admits` is given each call's
/// cost. Returns the share of calls that were refused, and the units that were accepted in a second.
async fn work(calls: u64, round_trip_ms: u64, admits: impl FnMut(f64) -> bool) -> (f64, f64) {
    let pace = Pace::new(None);
    let began_at = Instant::now();
    let admits = Mutex::new(admits);
    let totals = Mutex::new((0, 0, 0.0));
    let lane = async |units_each: f64, most_calls: u64| {
        while totals.lock().0 < calls {
            let load =
                Load { calls: pace.batch_calls(units_each).min(most_calls), units_each, is_backfill: true };
            let turn = pace.turn(load).await;
            sleep(Duration::from_millis(round_trip_ms / 2)).await;
            let verdicts = Vec::from_iter((0..load.calls).map(|_| admits.lock()(units_each)));
            sleep(Duration::from_millis(round_trip_ms / 2)).await;
            let accepted = verdicts.iter().filter(|is_admitted| **is_admitted).count() as u64;
            let refused_last = verdicts.iter().rev().take_while(|is_admitted| !**is_admitted).count() as u64;
            turn.accepted(accepted);
            if refused_last > 0 {
                turn.refused(refused_last, None);
            }
            let mut totals = totals.lock();
            *totals = (totals.0 + accepted, totals.1 + load.calls, totals.2 + accepted as f64 * units_each);
        }
    };
    futures::future::join_all([lane(3.0, 1), lane(3.0, 1), lane(1.0, 100), lane(1.0, 100)]).await;
    let (accepted, sent, units) = *totals.lock();
    (1.0 - accepted as f64 / sent as f64, units / began_at.elapsed().as_secs_f64())
}

#[tokio::test(start_paused = true)]
async fn g14_any_token_bucket_is_used_well_and_wastes_under_a_fifth() {
    for rate in [1.0, 3.0, 6.0, 25.0, 50.0, 500.0] {
        for burst_s in [0.2, 1.0, 10.0] {
            for (round_trip_ms, calls) in [(2, 300), (2, 5000), (100, 300), (100, 5000), (600, 2000)] {
                let capacity = f64::max(rate * burst_s, 3.0);
                let mut level = capacity;
                let mut filled_at = Instant::now();
                let (wasted, used) = work(calls, round_trip_ms, |cost| {
                    level = capacity.min(level + rate * filled_at.elapsed().as_secs_f64());
                    filled_at = Instant::now();
                    let is_admitted = level >= cost;
                    level -= if is_admitted { cost } else { 0.0 };
                    is_admitted
                })
                .await;
                let case = format!("{rate}/s, {burst_s} s of burst, {round_trip_ms} ms away, {calls} calls");
                assert!(wasted < 0.2, "{case}: {wasted} wasted");
                assert!(used > rate.min(50.0) * 0.3, "{case}: {used} used");
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn g14_a_quota_for_each_window_of_time_wastes_under_a_fifth() {
    for (quota, window_s) in [(5, 1), (15, 1), (50, 10), (100, 60)] {
        let began_at = Instant::now();
        let mut spent = (0, 0);
        let (wasted, used) = work(1000, 50, |_| {
            let window = began_at.elapsed().as_secs() / window_s;
            spent = (window, if spent.0 == window { spent.1 + 1 } else { 1 });
            spent.1 <= quota
        })
        .await;
        assert!(wasted < 0.2 && used > 0.5 * quota as f64 / window_s as f64, "{quota}: {wasted}, {used}");
    }
}

#[tokio::test(start_paused = true)]
async fn g12_refusals_at_random_do_not_slow_it_to_a_crawl() {
    for seed in 0..20 {
        for share in [0.02, 0.1, 0.3] {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (_, used) = work(3000, 10, |_| rng.f64() >= share).await;
            assert!(used > 20.0, "seed {seed}, with {share} refused: {used} units a second");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn the_tip_waits_for_at_most_one_request_of_a_backfill() {
    let pace = Pace::new(Some(1));
    let backfill =
        (0..50).map(|_| async { drop(pace.turn(Load { is_backfill: true, ..Load::default() }).await) });
    let tip = async {
        sleep(Duration::from_millis(100)).await;
        let asked_at = Instant::now();
        pace.turn(Load::default()).await;
        asked_at.elapsed()
    };
    let (_, waited) = tokio::join!(futures::future::join_all(backfill), tip);
    assert!(waited < Duration::from_secs(2), "{waited:?}");
}
