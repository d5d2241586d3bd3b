//! Work shared among threads is done exactly once.

use std::sync::atomic::{AtomicUsize, Ordering};
use tare_cpu::parts::{Bands, Grid};
use tare_cpu::thread_pool::ThreadPool;

fn with_threads(members: usize, test: impl FnOnce(&mut ThreadPool)) {
    std::thread::scope(|scope| {
        let mut thread_pool = ThreadPool::new(members);
        for _ in 1..members {
            let shared = thread_pool.shared();
            scope.spawn(move || shared.work(drop));
        }
        test(&mut thread_pool);
    });
}

#[test]
fn a_thread_pool_does_each_part_once_even_with_more_threads_than_cores() {
    with_threads(64, |thread_pool| {
        let (mut cells, mut scratch) = (vec![0u32; 13 * 29], vec![0.0; 64]);
        for round in 0..2000 {
            if round % 500 == 0 {
                std::thread::sleep(std::time::Duration::from_millis(10));
            }
            let grid = Grid::new(&mut cells, 29, 1 + round % 7, Bands::Every(1 + round % 5));
            thread_pool.for_each(if round % 2 == 0 { grid } else { grid.by_column() }, &mut scratch, |mut tile, _| {
                (0..tile.rows().len()).for_each(|row| tile.row(row).iter_mut().for_each(|cell| *cell += 1));
            });
        }
        assert!(cells.iter().all(|&cell| cell == 2000));
    });
}

#[test]
fn a_panic_in_a_part_reaches_the_leader_and_the_thread_pool_goes_on() {
    with_threads(3, |thread_pool| {
        let failing = std::panic::AssertUnwindSafe(|| {
            thread_pool.for_each(Grid::rows(&mut [0; 50], 1, 1), &mut [], |tile, _| assert_ne!(tile.band, 40));
        });
        assert!(std::panic::catch_unwind(failing).is_err());
        let done = AtomicUsize::new(0);
        thread_pool.for_each(Grid::rows(&mut [0; 50], 1, 1), &mut [], |_, _| {
            done.fetch_add(1, Ordering::Relaxed);
        });
        assert_eq!(done.into_inner(), 50);
    });
}

#[test]
fn time_at_a_barrier_is_counted_as_lost() {
    with_threads(4, |thread_pool| {
        let pause = std::time::Duration::from_millis(40);
        thread_pool.take_sharing();
        thread_pool.for_each(Grid::rows(&mut [0; 2], 1, 1), &mut [], |_, _| std::thread::sleep(pause));
        thread_pool.for_each(Grid::rows(&mut [0; 4], 1, 1), &mut [], |_, _| ());
        let sharing = thread_pool.take_sharing();
        assert_eq!((sharing.barriers, sharing.short_barriers), (2, 1));
        // Two parts keep at most half of four threads busy, and at least one.
        assert!(sharing.shared >= pause && 4 * sharing.lost >= pause && sharing.lost + pause / 2 <= sharing.shared);
        assert_eq!(thread_pool.take_sharing().barriers, 0);
    });
}

/// The worker here is so slow that it finishes nothing while the leader has anything to take.
#[test]
fn a_slow_member_keeps_no_more_than_a_third_of_its_share() {
    with_threads(2, |thread_pool| {
        let leader = std::thread::current().id();
        let [by_leader, by_worker] = [0, 0].map(AtomicUsize::new);
        let started = std::time::Instant::now();
        thread_pool.for_each(Grid::rows(&mut [0; 120], 1, 1), &mut [], |_, _| {
            let is_leader = std::thread::current().id() == leader;
            if is_leader { &by_leader } else { &by_worker }.fetch_add(1, Ordering::SeqCst);
            let waits = || {
                if is_leader { by_worker.load(Ordering::SeqCst) == 0 } else { by_leader.load(Ordering::SeqCst) < 100 }
            };
            while waits() {
                assert!(started.elapsed().as_secs() < 60, "the leader could not take the worker's parts");
                std::thread::yield_now();
            }
        });
        assert_eq!(by_leader.into_inner() + by_worker.into_inner(), 120);
    });
}
