//! What real prompts hold besides plain English: code, JSON, logs, lists and other languages.
//!
//! Their names and ids are drawn afresh, so a tokenizer meets new words at about the rate that it does in real text.

use fastrand::Rng;

use super::sentence::Grammar;
use super::words::{ADJECTIVES, NOUNS, SYLLABLES, VERBS, capitalized};

const RUSSIAN: [&str; 24] = [
    "по", "ра", "не", "ст", "ко", "на", "ли", "то", "ве", "про", "ни", "да", "за", "ме", "ль", "ов", "ен", "ка", "ть",
    "че", "сл", "ом", "бы", "ия",
];
const ACCENTED: [&str; 8] = ["é", "ü", "ña", "ção", "è", "ß", "ø", "ı"];

pub struct Passages {
    grammar: Grammar,
    rng: Rng,
}

impl Passages {
    pub fn new() -> Self {
        Self { grammar: Grammar::new(0), rng: Rng::with_seed(1) }
    }

    /// It starts and ends with no white space.
    pub fn next(&mut self) -> String {
        match self.rng.u8(..100) {
            0..44 => self.grammar.sentence(),
            44..54 => format!("{}\n\n{}", self.grammar.sentence(), self.grammar.sentence()),
            54..60 => {
                format!("See `{}` and \"{}\":\n- {}", self.identifier(), self.identifier(), self.grammar.sentence())
            }
            60..80 => self.code(),
            80..88 => self.json(),
            88..95 => self.log_line(),
            _ => self.foreign(),
        }
    }

    pub fn rare_word(&mut self) -> String {
        self.grammar.name() + self.grammar.word(&NOUNS)
    }

    fn code(&mut self) -> String {
        let [function, first, second, field] = [(); 4].map(|()| self.identifier());
        let class = capitalized(&self.identifier().replace('_', ""));
        let number = self.rng.u16(..2_000);
        match self.rng.u8(..3) {
            0 => format!(
                "def {function}(self, {first}, {second}=None):\n        if not self.{field}:\n            raise {class}Error({first})\n        return {second}[{number}]"
            ),
            1 => format!(
                "let {first}: Option<{class}> = {second}.{function}(&self.{field}, {number})?;\n    // {}",
                self.grammar.sentence()
            ),
            _ => format!(
                "for (const {first} of this.{field}) {{\n    await {class}.{function}({first}, '{second}');\n  }}"
            ),
        }
    }

    fn json(&mut self) -> String {
        let key = self.identifier();
        let flag = self.identifier();
        let name = self.grammar.name();
        let id = self.rng.u64(..) >> 16;
        format!(
            "{{\"id\": \"{id:x}\", \"{key}\": \"{name}\", \"{flag}\": {}, \"total\": {:.2}}}",
            self.rng.bool(),
            self.rng.f64() * 900.0
        )
    }

    fn log_line(&mut self) -> String {
        let folder = self.identifier();
        let file = self.identifier();
        let host = self.grammar.name().to_lowercase();
        let [day, hour, minute] = [28, 24, 60].map(|end| self.rng.u8(1..end));
        format!(
            "2026-03-{day:02}T{hour:02}:{minute:02}Z WARN https://{host}.example/{folder}/{file}?v={:x} returned {}",
            self.rng.u32(..),
            self.rng.u16(400..505)
        )
    }

    fn foreign(&mut self) -> String {
        let rng = &mut self.rng.fork();
        let language = self.rng.u8(..3);
        let mut pick = |list: &[&'static str]| list[rng.usize(..list.len())];
        let words = (0..self.rng.usize(4..10)).map(|_| match language {
            0 => String::from_iter((0..self.rng.usize(1..5)).map(|_| pick(&RUSSIAN))),
            1 => [pick(&SYLLABLES), pick(&ACCENTED), pick(&SYLLABLES)].concat(),
            _ => String::from_iter((0..self.rng.usize(1..4)).map(|_| self.rng.char('\u{4e00}'..'\u{5200}'))),
        });
        Vec::from_iter(words).join(if language == 2 { "" } else { " " }) + "."
    }

    fn identifier(&mut self) -> String {
        let verb = self.grammar.word(&VERBS);
        let adjective = self.grammar.word(&ADJECTIVES);
        let noun = self.grammar.word(&NOUNS);
        match self.rng.u8(..8) {
            0..3 => noun.to_owned(),
            3..5 => format!("{verb}_{noun}"),
            5 => format!("{verb}{}{}", capitalized(adjective), capitalized(noun)),
            6 => format!("{adjective}{}", capitalized(noun)),
            _ => format!("{}_{}", &noun[..noun.len().min(3)], self.grammar.name().to_lowercase()),
        }
    }
}
