//! Rewrites a `tokenizer.json` into the tokenizer that Transformers 5, and so vLLM, really builds.
//!
//! When `tokenizer_config.json` names a class with a constructor of its own, Transformers takes the
//! vocabulary, the merges and the post-processor from the file, and the rest from that constructor
//! (`convert_to_native_format` in `tokenization_utils_tokenizers.py`). Other classes, such as
//! Llama 3's, use the file as it is.

use serde_json::{Value, json};

/// Prefixes of the common model types for which `AutoTokenizer` uses the file, whatever class is named.
const USE_THE_FILE: &str = "deepseek_ ernie4_5 glm gpt_bigcode granite hyperclovax internlm2 jamba kimi_ llava \
    minicpm minimax_m2 ministral mistral mixtral molmo olmo2 olmo3 phi3 phimoe pixtral smolvlm stablelm step3";

const QWEN2_WORDS: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

/// `config` is the model's `tokenizer_config.json`, and `model_type` comes from its `config.json`.
pub fn rebuild(file: &mut Value, config: &Value, model_type: &str) {
    let uses_the_file = USE_THE_FILE.split(' ').any(|prefix| model_type.starts_with(prefix));
    if uses_the_file || !file["model"]["merges"].is_array() {
        return;
    }
    // These models' own class has the pattern that their file has.
    if model_type.starts_with("qwen3_5") {
        return;
    }
    let class = match model_type {
        "qwen2" => "Qwen2Tokenizer",
        _ => config["tokenizer_class"].as_str().unwrap_or_default().trim_end_matches("Fast"),
    };
    let add_prefix_space = config["add_prefix_space"].as_bool();
    let byte_level = |use_regex: bool| {
        let add_prefix_space = add_prefix_space.unwrap_or(false);
        json!({"type": "ByteLevel", "add_prefix_space": add_prefix_space, "use_regex": use_regex})
    };
    match class {
        "GPT2Tokenizer" => {
            file["normalizer"] = Value::Null;
            file["pre_tokenizer"] = byte_level(true);
        }
        "Qwen2Tokenizer" => {
            let words =
                json!({"type": "Split", "pattern": {"Regex": QWEN2_WORDS}, "behavior": "Isolated", "invert": false});
            file["normalizer"] = json!({"type": "NFC"});
            file["pre_tokenizer"] = json!({"type": "Sequence", "pretokenizers": [words, byte_level(false)]});
        }
        // Some byte-level models name this class by mistake, and Transformers exempts them by name.
        "LlamaTokenizer" if file["model"]["byte_fallback"] == true => {
            let scheme = match (add_prefix_space, config["legacy"].as_bool()) {
                (Some(false), _) => "never",
                (_, Some(true)) => "always",
                _ => "first",
            };
            file["normalizer"] = Value::Null;
            file["pre_tokenizer"] =
                json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false});
        }
        _ => return,
    }
    file["model"]["ignore_merges"] = false.into();
}
