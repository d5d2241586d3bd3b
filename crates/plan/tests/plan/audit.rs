//! The oddities of published GGUFs, on sparse files.

use tare_formats::{Role, Spec, TensorType};
use tare_plan::{Audit, Basis, Parameters, Plan, Settings};
use tare_tests::gguf::{Gguf, IQ4_NL, Q4_K, Q8_0};

fn audit(gguf: &Gguf, name: &str) -> Audit {
    Audit::of(&Spec::open(gguf.write(tempfile::tempdir().as_ref().unwrap(), name)).unwrap())
}

#[test]
fn a_metadata_shard_and_a_lookup_table_add_up_and_the_table_is_not_resident() {
    let folder = tempfile::tempdir().unwrap();
    let first = Gguf::model("qwen3", 1).shard(0, 3).write(&folder, "m-00001-of-00003.gguf");
    Gguf::default().shard(1, 3).with_qwen3_tensors(1).write(&folder, "m-00002-of-00003.gguf");
    (Gguf::default().shard(2, 3).number("split.tensors.count", 14))
        .tensor("per_layer_token_embd.weight", &[320_001_536, 160], IQ4_NL, 28_800_138_240)
        .write(&folder, "m-00003-of-00003.gguf");
    let spec = Spec::open(first).unwrap();
    let audit = Audit::of(&spec);
    let table = audit.by_role[&Role::Lookup];
    assert_eq!((table.values, table.bytes, audit.files[2].header_bytes), (51_200_245_760, 28_800_138_240, 192));
    assert!(audit.adds_up() && audit.files[0].tensor_bytes == 0);
    let rest = 4 * Parameters::count(&spec).active;
    assert_eq!((audit.resident_bytes, Plan::new(&spec, &Settings::default()).unwrap().weights_bytes()), (rest, rest));
}

#[test]
fn an_unknown_type_is_sized_by_the_gap_and_labelled() {
    let gguf =
        Gguf::model("qwen3", 1).tensor("a", &[64, 256], 99, 4608).floats("b", &[8]).tensor("c", &[64, 256], 144, 4352);
    let audit = audit(&gguf, "m");
    let bits = [99, 144].map(|id| audit.by_type[&TensorType::Unknown(id)].bits_per_value());
    assert_eq!((bits, audit.basis), ([Some(2.25), Some(2.125)], Basis::Estimated));
}

#[test]
fn claims_are_set_beside_the_tensors() {
    let gguf = (Gguf::model("qwen3moe", 1).number("general.file_type", 10))
        .tensor("token_embd.weight", &[16, 256], Q4_K, 16 * 144)
        .tensor("blk.0.ffn_up_exps.weight", &[2, 24, 256], Q8_0, 48 * 8 * 34);
    let verdicts =
        |name| audit(&gguf, name).claims.into_iter().map(|claim| (claim.mix, claim.agrees)).collect::<Vec<_>>();
    assert_eq!(verdicts("Qwen3-30B-A3B-UD-iq4_xs.gguf"), [("IQ4_XS".into(), false), ("Q2_K".into(), false)]);
    assert_eq!(verdicts("Qwen3.Q8_0.gguf")[0], ("Q8_0".into(), true));
    let audit = audit(&gguf, "m");
    assert_eq!((audit.bits_per_weight, audit.expert_bits_per_weight), (Some(7.5), Some(8.5)));
}

#[test]
fn padding_is_accounted_for_and_stray_bytes_are_not() {
    let folder = tempfile::tempdir().unwrap();
    let gguf = Gguf::default().floats("a", &[3]).floats("b", &[5]);
    for (data_bytes, padding_bytes, adds_up) in [(64, 32, true), (52, 20, true), (96, 32, false)] {
        let path = gguf.write(&folder, "m");
        std::fs::File::options()
            .write(true)
            .open(&path)
            .unwrap()
            .set_len(gguf.header().len() as u64 + data_bytes)
            .unwrap();
        let audit = Audit::of(&Spec::open(path).unwrap());
        assert_eq!((audit.files[0].padding_bytes, audit.adds_up()), (padding_bytes, adds_up));
    }
}
