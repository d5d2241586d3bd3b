//! What a tensor is for, as its name tells in any format.

/// What a tensor is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    Embedding,
    /// With its query and key norms, biases and sinks; also a linear-attention block.
    Attention,
    /// Dense blocks and shared experts: what every token passes through.
    FeedForward,
    Router,
    Experts,
    Norms,
    Head,
    /// An image or audio encoder, which text never reaches.
    Vision,
    /// A table of which a token reads a few rows, so that it need not be resident.
    Lookup,
    /// A multi-token-prediction layer, which plain decoding never reads.
    Prediction,
    /// A tied head that the file stores a second time.
    Duplicate,
    /// Stored RoPE frequencies and the like, which are not parameters.
    Constants,
    Other,
}

impl Role {
    pub const fn name(self) -> &'static str {
        match self {
            Self::Embedding => "embedding",
            Self::Attention => "attention",
            Self::FeedForward => "feed_forward",
            Self::Router => "router",
            Self::Experts => "experts",
            Self::Norms => "norms",
            Self::Head => "head",
            Self::Vision => "vision",
            Self::Lookup => "lookup",
            Self::Prediction => "prediction",
            Self::Duplicate => "duplicate_head",
            Self::Constants => "constants",
            Self::Other => "other",
        }
    }

    /// Whether generating text needs the tensor in memory.
    pub const fn is_resident(self) -> bool {
        !matches!(self, Self::Vision | Self::Lookup | Self::Prediction | Self::Duplicate)
    }
}

/// A tensor's role and layer, from its name in either format.
pub fn classify(name: &str) -> (Role, Option<usize>) {
    let pieces: Vec<&str> = name.split('.').collect();
    let layer = pieces.windows(2).find_map(|pair| {
        matches!(pair[0], "blk" | "layers" | "layer" | "h" | "blocks").then(|| pair[1].parse().ok()).flatten()
    });
    let is = |words: &[&str]| pieces.iter().any(|piece| words.contains(piece));
    let has = |words: &[&str]| words.iter().any(|word| name.contains(word));
    let role = if has(&["vision", "visual", "multi_modal", "modality_projection", "audio_tower"])
        || matches!(pieces[0], "v" | "mm")
    {
        return (Role::Vision, None);
    } else if is(&["mtp", "nextn"]) {
        Role::Prediction
    } else if has(&["per_layer_token_embd", "embed_tokens_per_layer", "ngram_embedding"]) {
        Role::Lookup
    } else if has(&["rope_freqs", "rope_factors", "inv_freq", "position_ids", "e_score_correction", "exp_probs_b"])
        || is(&["ple_embedding"])
    {
        Role::Constants
    } else if has(&["q_norm", "k_norm", "_a_norm", "_a_layernorm", "ssm_", "linear_attn", "indexer"]) {
        Role::Attention
    } else if has(&["norm", "Norm"]) || pieces.iter().any(|piece| piece.starts_with("ln_")) {
        Role::Norms
    } else if has(&["shexp", "shared_expert"]) {
        Role::FeedForward
    } else if has(&["_exps"]) || is(&["experts"]) {
        Role::Experts
    } else if is(&["ffn_gate_inp", "router", "gate"]) {
        Role::Router
    } else if has(&["attn", "attention"]) {
        Role::Attention
    } else if has(&["ffn", "mlp", "feed_forward"]) || layer.is_some() && is(&["intermediate", "output"]) {
        Role::FeedForward
    } else if layer.is_none() && is(&["output", "lm_head", "embed_out"]) {
        Role::Head
    } else if has(&["embd", "embed"]) || is(&["wte", "wpe", "token_types"]) {
        Role::Embedding
    } else {
        Role::Other
    };
    (role, layer)
}
