//! A chat template, run as Transformers runs it and within bounds of time and output.

use minijinja::syntax::SyntaxConfig;
use minijinja::{AutoEscape, Environment, Error, Value, context};

use super::bounded::BoundedBuffer;
use super::python;

const NAME: &str = "chat_template";

/// A unit of fuel is about one template instruction. Common templates use 30 to 300 a message, and some,
/// such as Gemma 4's, look at every other message for each.
const BASE_FUEL: u64 = 100_000;
const FUEL_PER_BYTE: u64 = 30;
const FUEL_PER_PAIR_OF_MESSAGES: u64 = 40;
/// About a second and a half.
const MAX_FUEL: u64 = 50_000_000;
/// The output may be so many times the input, plus the template's own words.
const MAX_GROWTH: usize = 4;
const MAX_OWN_BYTES: usize = 32 << 10;

#[derive(Clone, Copy, Default)]
pub struct InputSize {
    pub bytes: usize,
    pub messages: usize,
}

pub struct Template {
    environment: Environment<'static>,
    /// Whether a message's content must be a list of parts, and not a string.
    pub takes_parts: bool,
    pub knows_developer_role: bool,
    /// Whether the template refuses a system message that is not the first.
    pub needs_system_first: bool,
    /// Whether it can be given [excerpts](super::excerpt). False until that has been probed.
    pub takes_excerpts: bool,
    source: String,
}

impl Template {
    pub fn compile(source: &str, special_tokens: &[(String, String)]) -> Result<Self, Error> {
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment.set_auto_escape_callback(|_| AutoEscape::None);
        environment.set_debug(false);
        python::add_builtins(&mut environment);
        for (name, token) in special_tokens {
            environment.add_global(name.clone(), token);
        }
        // Jinja reads every kind of line end in a template as a line feed.
        let source = source.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
        environment.add_template_owned(NAME, without_generation_tags(&source))?;
        let knows_developer_role = source.contains("'developer'") || source.contains("\"developer\"");
        let mut template = Self {
            environment,
            takes_parts: false,
            needs_system_first: false,
            knows_developer_role,
            takes_excerpts: false,
            source,
        };
        template.takes_parts = template.unpacks_parts();
        template.needs_system_first = template.refuses_late_system();
        Ok(template)
    }

    pub fn render(&self, variables: Value, InputSize { bytes, messages }: InputSize) -> Option<String> {
        // Fuel is a setting of the environment, whose copy shares the compiled template.
        let mut environment = self.environment.clone();
        let fuel = BASE_FUEL + FUEL_PER_BYTE * bytes as u64 + FUEL_PER_PAIR_OF_MESSAGES * (messages as u64).pow(2);
        environment.set_fuel(Some(fuel.min(MAX_FUEL)));
        let likely_bytes = bytes + bytes / 8 + 256;
        let mut output = BoundedBuffer::new(likely_bytes, bytes * MAX_GROWTH + MAX_OWN_BYTES);
        environment.get_template(NAME).ok()?.render_captured_to(variables, &mut output).ok()?;
        output.into_string()
    }

    /// Whether the text starts with a tag, such as `<tool_response>`, that the template has too.
    pub fn knows_tag_at_start_of(&self, text: &str) -> bool {
        let text = text.trim_start();
        text.starts_with('<') && text.find('>').is_some_and(|end| self.source.contains(&text[..=end]))
    }

    fn refuses_late_system(&self) -> bool {
        let messages = Value::from(["system", "user", "system", "user"].map(|role| context! { role, content => "t" }));
        self.render(context! { messages, add_generation_prompt => false }, InputSize::default()).is_none()
    }

    /// vLLM searches the syntax tree for a loop over a message's content. We have no syntax tree, so
    /// we try a list: a template with such a loop prints each part's text and not its structure.
    fn unpacks_parts(&self) -> bool {
        let texts = ["first probe", "second probe"];
        let content = Value::from(texts.map(|text| context! { type => "text", text }));
        let messages = Value::from([context! { role => "user", content }]);
        let output =
            self.render(context! { messages, tools => (), documents => () }, InputSize::default()).unwrap_or_default();
        let shows_texts = texts.iter().all(|text| output.contains(text));
        let shows_structure = output.contains("'text'") || output.contains("\"text\"");
        shows_texts && !shows_structure
    }
}

/// `{% generation %}` blocks mark the assistant's words for training, and render as their body.
fn without_generation_tags(source: &str) -> String {
    let rewrite = |piece: &str| {
        let tag = piece.split_once("%}").map(|(tag, _)| tag.trim_matches(['-', '+']).trim());
        match tag {
            Some("generation") => piece.replacen("generation", "if true", 1),
            Some("endgeneration") => piece.replacen("endgeneration", "endif", 1),
            _ => piece.to_owned(),
        }
    };
    source.split_inclusive("{%").map(rewrite).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn compiled(source: &str) -> Template {
        Template::compile(source, &[("bos_token".into(), "<s>".into())]).unwrap()
    }

    fn rendered(source: &str) -> Option<String> {
        compiled(source).render(context! {}, InputSize::default())
    }

    #[test]
    fn generation_blocks_render_as_their_body() {
        let source = "a {%- generation -%} generation {% endgeneration %}\nb{%generation%}c{%endgeneration%}";
        assert_eq!(rendered(source).unwrap(), "ageneration bc");
    }

    #[test]
    fn a_template_saved_on_windows_renders_like_a_clean_one() {
        assert_eq!(rendered("\u{feff}  {% if true %}\r\n{{ bos_token }}\r\n{% endif %}\r\n").unwrap(), "<s>\n");
    }

    #[test]
    fn endless_work_and_endless_output_are_stopped() {
        assert_eq!(rendered("{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}"), None);
        assert_eq!(rendered("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}"), None);
        assert_eq!(rendered("{% for a in range(30) %}{{ 'x' * 1000 }}{% endfor %}").unwrap().len(), 30_000);
        assert_eq!(rendered("{% for a in range(40) %}{{ 'x' * 1000 }}{% endfor %}"), None);
    }

    #[test]
    fn a_template_that_looks_back_from_every_message_has_fuel_for_a_long_conversation() {
        let template = compiled(
            "{% for m in messages %}{% set ns = namespace(last=none) %}{% for i in range(loop.index0 - 1, -1, -1) %}\
             {% if ns.last is none and messages[i]['role'] != 'tool' %}{% set ns.last = messages[i]['role'] %}{% endif %}\
             {% endfor %}{% for other in messages[loop.index:] %}{% if other['role'] == 'tool' %}!{% endif %}{% endfor %}.{% endfor %}",
        );
        let messages = Value::from(vec![context! { role => "user" }; 400]);
        let text = template.render(context! { messages }, InputSize { bytes: 8_000, messages: 400 });
        assert_eq!(text, Some(".".repeat(400)));
    }

    #[test]
    fn only_templates_that_loop_over_content_take_parts() {
        for (body, takes_parts) in [
            ("{% for part in m.content %}{{ part.text }}{% endfor %}", true),
            ("{{ m.content if m.content is string else m.content | map(attribute='text') | join }}", true),
            ("{{ m.content | trim }}", false),
            ("{{ m.content | tojson }}", false),
            ("{{ 'said: ' + m.content }}", false),
            ("{{ m.content if m.content is string }}", false),
        ] {
            let source = format!("{{% for m in messages %}}{body}{{% endfor %}}");
            assert_eq!(compiled(&source).takes_parts, takes_parts, "{body}");
        }
    }
}
