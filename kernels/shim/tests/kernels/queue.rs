use candle_core::DType;
use tare_cuda::{Product, Unavailable};
use tare_quant::BlockType::F16;
use tare_shim::Shim;

use crate::{Random, assert_holds, queue, queue_on, tensor, zeros};

#[test]
fn a_list_that_comes_round_again_is_replayed_and_one_on_other_memory_is_not() {
    let (mut random, shim) = (Random::new(), Shim::default());
    let mut queue = queue_on(&shim);
    let (weights, input) = (random.weights(F16, 4, 8), zeros(8, DType::F32));
    let outs = [(); 2].map(|()| zeros(4, DType::F32));
    for (out, counts) in [(0, (4, 0, 0)), (0, (4, 1, 1)), (1, (8, 1, 1)), (0, (8, 1, 2))] {
        let (x, out) = (random.values(8), &outs[out]);
        queue.write(&input, &x).unwrap();
        queue.write(out, &[0f32; 4]).unwrap();
        for _ in 0..4 {
            queue.accumulate(&input, 1, Product { matrix: &weights.matrix, bias: None, out }).unwrap();
        }
        assert_holds(&mut queue, out, &weights.times(&x).iter().map(|y| 4.0 * y).collect::<Vec<_>>(), "four sums");
        let state = shim.state();
        assert_eq!((state.launches, state.recordings, state.replays), counts);
    }
}

#[test]
fn a_launch_that_would_stray_is_refused() {
    let (mut random, mut queue) = (Random::new(), queue());
    let (matrix, odd) = (&random.weights(F16, 4, 8).matrix, &random.weights(F16, 4, 12).matrix);
    let (room, short) = (tensor(&random.values(64)), tensor(&random.values(7)));
    let (askew, strided) = (room.narrow(0, 1, 32).unwrap(), room.reshape((8, 8)).unwrap().t().unwrap());
    for (matrix, input, tokens, out, words) in [
        (matrix, &short, 1, &room, "needs 32 bytes"),
        (matrix, &room, 2, &short, "needs 32 bytes"),
        (matrix, &askew, 1, &room, "start on 16 bytes"),
        (matrix, &strided, 1, &room, "contiguous"),
        (matrix, &room, 0, &room, "CUDA's limits"),
        (odd, &room, 1, &room, "8 at a time"),
    ] {
        let error = queue.accumulate(input, tokens, Product { matrix, bias: None, out }).unwrap_err();
        assert!(error.to_string().contains(words), "{words}: {error}");
    }
}

#[test]
fn a_driver_that_is_older_than_the_toolkit_is_refused_with_both_versions() {
    let message = Unavailable::check_driver(13_000, 13_010).unwrap_err().to_string();
    assert!(message.contains("supports CUDA 13.0") && message.contains("needs CUDA 13.1"), "{message}");
    assert_eq!(Unavailable::check_driver(13_010, 13_010), Ok(()));
}

#[test]
fn only_a_machine_with_no_gpu_goes_to_the_cpu_without_a_warning() {
    let mismatch = Unavailable::Driver("CUDA_ERROR_SYSTEM_DRIVER_MISMATCH".into());
    assert!(mismatch.is_a_fault() && mismatch.to_string().contains("reboot"));
    assert!(!Unavailable::Missing { count: 0 }.is_a_fault());
}
