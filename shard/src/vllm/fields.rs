//! What each field of vLLM's requests means to a quota. A test holds these lists against the engine's own
//! schemas, and `expediter check` against a live replica's. A message's fields are written as `messages.NAME`.

/// Engine controls that clients may not set. The first and the last two can replace the prompt that we counted,
/// and `request_id` could name another tenant's request.
pub const WITHHELD_FIELDS: [&str; 7] = [
    "kv_transfer_params",
    "ec_transfer_params",
    "vllm_xargs",
    "priority",
    "request_id",
    "mm_payload",
    "return_mm_kwargs",
];

/// These fields are removed on the Responses API, or refused there.
const STATEFUL: &str = "background conversation previous_response_id store";

/// These fields reach the model, or decide how much of it runs or whose cache it uses.
const COUNTED: &str = "add_generation_prompt add_special_tokens cache_salt chat_template chat_template_kwargs \
    continue_final_message data data_1 data_2 documents echo encoding_format file hotwords input instruction instructions items logprobs \
    max_completion_tokens max_output_tokens max_tokens messages model n output_config padding previous_input_messages \
    prompt prompt_embeds prompt_logprobs queries query reasoning reasoning_effort session_id stream stream_continuous_usage_stats \
    stream_include_usage stream_interval stream_options suffix system text_1 text_2 thinking tools \
    truncate_prompt_tokens truncation truncation_side \
    messages.content messages.name messages.reasoning messages.refusal messages.role messages.task \
    messages.tool_call_id messages.tool_calls messages.tools";

/// These fields shape the sampling or the reply, can only make a prompt smaller, or are never read. The few that
/// can change what a media part costs do so within the model's context, and the engine's count is billed.
const HARMLESS: &str = "allowed_token_ids bad_words dimensions embed_dtype enable_response_messages endianness \
    frequency_penalty ignore_eos include include_reasoning include_stop_str_in_output language length_penalty logit_bias \
    logprob_token_ids max_tokens_per_doc max_tokens_per_query max_tool_calls media_io_kwargs metadata min_p \
    min_tokens mm_processor_kwargs parallel_tool_calls presence_penalty prompt_cache_key prompt_cache_options \
    prompt_cache_retention repetition_detection repetition_penalty response_format \
    return_documents return_prompt_text return_token_ids return_token_offsets return_token_strs \
    return_tokens_as_token_ids return_weight_versions routed_experts_prompt_start safety_identifier seed service_tier \
    skip_special_tokens spaces_between_special_tokens stop stop_sequences stop_token_ids structured_outputs \
    task temperature text thinking_token_budget timestamp_granularities[] to_language tokens tool_choice top_k \
    top_logprobs top_n top_p transcript_mode use_activation use_beam_search user watermarking \
    messages.audio messages.author messages.channel messages.content_type messages.function_call messages.recipient";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FieldClass {
    Counted,
    Dropped,
    Harmless,
}

pub fn class_of(field: &str) -> Option<FieldClass> {
    let is_in = |list: &str| list.split(' ').any(|name| name == field);
    if is_in(COUNTED) {
        Some(FieldClass::Counted)
    } else if is_in(STATEFUL) || WITHHELD_FIELDS.contains(&field) {
        Some(FieldClass::Dropped)
    } else if is_in(HARMLESS) {
        Some(FieldClass::Harmless)
    } else {
        None
    }
}
