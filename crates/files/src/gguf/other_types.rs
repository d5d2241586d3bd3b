//! Type ids that llama.cpp has dropped, or that only its forks have.

#[rustfmt::skip]
const DROPPED: [(u32, &str); 7] = [
    (4, "Q4_2"), (5, "Q4_3"), (31, "Q4_0_4_4"), (32, "Q4_0_4_8"), (33, "Q4_0_8_8"), (37, "IQ4_NL_4_8"), (38, "IQ4_NL_8_8"),
];
#[rustfmt::skip]
const FORKED: [(u32, &str); 19] = [
    (133, "Q6_0"), (134, "IQ1_BN"), (135, "IQ2_BN"), (137, "IQ2_K"), (138, "IQ3_K"), (139, "IQ4_K"), (140, "IQ5_K"),
    (141, "IQ6_K"), (144, "IQ4_KS"), (145, "IQ2_KS"), (146, "IQ4_KSS"), (151, "Q8_KV"), (152, "IQ5_KS"), (153, "IQ2_KT"),
    (154, "IQ3_KT"), (155, "IQ4_KT"), (156, "IQ3_KS"), (157, "IQ2_KL"), (158, "IQ1_KT"),
];

/// What is known of a type that has no [`tare_quant::BlockType`].
pub fn other_type(id: u32) -> Option<String> {
    let among = |names: &[(u32, &'static str)]| names.iter().find(|known| known.0 == id).map(|known| known.1);
    let dropped = among(&DROPPED).map(|name| format!("{name}, which llama.cpp has dropped"));
    let forked = among(&FORKED).map(|name| format!("ik_llama.cpp's {name}"));
    dropped.or(forked).or_else(|| (id == 36).then(|| "BitNet's I2_S".into()))
}
