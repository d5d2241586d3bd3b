use tare_engine::{Backing, CacheType, Engine, Error, Limits, Pack, Residency, Source, Spec};
use tare_tests::fixtures;

use crate::{builder, spec};

#[test]
fn a_bound_admits_the_plan_to_the_byte_and_says_what_else_would_fit() {
    let spec = spec("dense");
    let builder = builder(&spec).context_tokens(8192).slots(4);
    let planned = builder.admit().unwrap().plan().total_bytes();
    assert_eq!(builder.clone().memory_bytes(planned).load().unwrap().plan().total_bytes(), planned);

    let tight = builder.memory_bytes(planned - 1);
    let Err(Error::DoesNotFit(shortfall)) = tight.load() else { panic!("it should not fit") };
    assert_eq!((shortfall.budget.total_bytes(), shortfall.budget.limits.host_bytes), (planned, planned - 1));
    assert!(format!("{shortfall:?}").len() < 200);
    let remedies = shortfall.remedies(&Source::Local { path: fixtures().join("dense"), name: None });
    assert_eq!(remedies.iter().find_map(|remedy| remedy.context_tokens), Some(8192 - 64));
    assert_eq!(remedies.iter().find_map(|remedy| remedy.slots), Some(3));
    assert!(tight.clone().context_tokens(8192 - 64).admit().is_ok() && tight.slots(3).admit().is_ok());
}

#[test]
fn the_best_cache_type_that_fits_is_taken_and_a_fixed_side_stays() {
    let spec = spec("dense");
    let builder = builder(&spec).context_tokens(65_536);
    let whole = builder.admit().unwrap().plan().clone();
    let types = |spared_bytes: u64, keys| {
        let engine = builder.clone().memory_bytes(whole.total_bytes() - spared_bytes).best_cache(keys, None).load()?;
        Ok::<_, Error>([engine.plan().settings.key_type, engine.plan().settings.value_type])
    };
    assert_eq!(types(0, None).unwrap(), [CacheType::F16; 2]);
    assert_eq!(types(1, None).unwrap(), [CacheType::T8; 2]);
    assert_eq!(types(whole.kv_bytes() * 6 / 10, None).unwrap(), [CacheType::T4; 2]);
    assert_eq!(types(1, Some(CacheType::F16)).unwrap(), [CacheType::F16, CacheType::T8]);
    assert!(matches!(types(whole.kv_bytes(), None), Err(Error::DoesNotFit(_))));
}

#[test]
fn a_config_alone_is_admitted_and_runs_on_random_weights() {
    let config = Spec::open(fixtures().join("moe/config.json")).unwrap();
    assert!(builder(&config).admit().is_ok() && builder(&config).load().is_err());
    let mut engine = builder(&config).backing(Backing::Random).load().unwrap();
    let mut sequence = engine.sequence().unwrap();
    assert_eq!(engine.feed(&mut sequence, &[1, 2]).unwrap().len(), 320);
}

#[test]
fn the_librarys_errors_name_no_flag() {
    let spec = spec("dense");
    let mut engine = builder(&spec).context_tokens(4).load().unwrap();
    let mut sequence = engine.sequence().unwrap();
    let mut split = tare_engine::Options { device: tare_engine::Device::Cpu, ..Default::default() };
    split.settings.gpu = Some(Default::default());
    for message in [
        engine.feed(&mut sequence, &[1; 5]).unwrap_err().to_string(),
        Engine::load(&spec, &split).err().unwrap().to_string(),
        builder(&spec).memory_bytes(1).admit().unwrap_err().to_string(),
    ] {
        assert!(!message.contains("--"), "{message}");
    }
}

#[test]
fn a_plain_load_is_admitted_like_any_other() {
    let mut options = tare_engine::Options::default();
    options.settings.context_tokens = 1 << 30;
    options.settings.slots = 64;
    assert!(matches!(Engine::load(&spec("dense"), &options), Err(Error::DoesNotFit(_))));
}

#[test]
fn only_weights_that_stay_mapped_may_page() {
    for (model, residency) in [("gpt-oss/model.gguf", Some(Residency::Mapped)), ("gpt-oss", None)] {
        let plan = builder(&spec(model)).admit().unwrap().plan().clone();
        let mut limits = Limits::bound(plan.total_bytes() - 1);
        limits.may_page = true;
        let asked = plan.changed(|settings| settings.pack = Pack::Auto).unwrap();
        let budget = tare_plan::choose(vec![asked], limits).unwrap().budget;
        assert_eq!(budget.is_admitted().then(|| budget.plans[0].host_residency()), residency, "{model}");
    }
}
