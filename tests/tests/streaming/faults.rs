use std::fs::{self, File};

use serde_json::json;
use tare_engine::Spec;
use tare_tests::experts::many_experts;

use crate::{builder, streamed, tokens};

#[test]
fn a_changed_file_is_an_error_that_names_it_and_spoils_nothing() {
    // With a tied embedding, the first read of a pass is an expert's, after a recurrent state has moved on.
    for is_tied in [true, false] {
        let model = many_experts("hybrid-moe", json!({"tie_word_embeddings": is_tied}));
        let spec = Spec::open(model.path()).unwrap();
        let prompt = tokens(40);
        let mut mapped = builder(&spec).load().unwrap();
        let mut sequence = mapped.sequence().unwrap();
        mapped.feed(&mut sequence, &prompt[..16]).unwrap();
        let expected = mapped.feed(&mut sequence, &prompt[16..]).unwrap().to_vec();
        drop(mapped);

        let path = model.path().join("model.safetensors");
        let whole = fs::read(&path).unwrap();
        let modified = fs::metadata(&path).unwrap().modified().unwrap();
        let rewrite = |bytes: &[u8], time| {
            fs::write(&path, bytes).unwrap();
            File::options().write(true).open(&path).unwrap().set_modified(time).unwrap();
        };
        for (damaged, time) in [(vec![0; whole.len()], std::time::UNIX_EPOCH), (Vec::new(), modified)] {
            let mut engine = streamed(&builder(&spec), 0.3).load().unwrap();
            let mut sequence = engine.sequence().unwrap();
            engine.feed(&mut sequence, &prompt[..16]).unwrap();
            rewrite(&damaged, time);
            for _ in 0..3 {
                let error = engine.feed(&mut sequence, &prompt[16..]).unwrap_err().to_string();
                assert!(error.contains("model.safetensors") && error.contains("changed"), "{error}");
            }
            rewrite(&whole, modified);
            assert_eq!(sequence.tokens(), &prompt[..16]);
            assert_eq!(engine.feed(&mut sequence, &prompt[16..]).unwrap(), expected);
        }
    }
}

#[test]
#[cfg(unix)]
fn a_file_that_is_deleted_goes_on_being_read() {
    let model = many_experts("moe", json!({}));
    let spec = Spec::open(model.path()).unwrap();
    let expected = crate::bits(&mut builder(&spec).load().unwrap(), 20);
    let mut engine = streamed(&builder(&spec), 0.0).load().unwrap();
    drop(model);
    assert!(crate::bits(&mut engine, 20) == expected);
}
