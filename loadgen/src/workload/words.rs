//! The vocabulary of the prose. Each list has its most frequent words first, and inflects regularly.

use std::sync::LazyLock;

type List = LazyLock<Vec<&'static str>>;

fn list(words: &'static str) -> Vec<&'static str> {
    words.split(' ').collect()
}

pub static NOUNS: List = List::new(|| {
    list(
        "customer system report order team account question service policy request document answer product project \
         number company user result problem message price market record plan payment manager office contract year \
         week month day hour student teacher school city country family friend doctor patient hospital lawyer court \
         driver vehicle engine road bridge river harbor island forest garden village station airport ticket \
         passenger journey hotel room kitchen table window door letter book page chapter story author reader editor \
         article picture camera screen keyboard printer network server database program function variable error \
         warning method model example pattern signal sensor device battery cable circuit machine factory worker \
         supplier warehouse shipment package parcel invoice receipt refund discount budget expense profit loan \
         deposit balance currency bank investor partner director employee colleague candidate interview meeting \
         schedule deadline agenda proposal decision opinion argument reason purpose goal strategy priority risk \
         benefit option feature version release update incident outage alert threshold limit measure estimate \
         forecast survey sample experiment theory formula equation diagram chart column row field label category \
         summary detail section paragraph sentence phrase language translation lesson course exam grade degree \
         library museum theater concert song instrument painter artist poem novel festival holiday season storm \
         cloud mountain valley desert ocean beach lake farm farmer crop seed tree flower animal bird horse insect \
         cell protein molecule element metal crystal planet satellite telescope laboratory scientist engineer \
         architect building floor ceiling wall roof fence gate tunnel tower street avenue district region border \
         nation government minister council committee election voter citizen resident neighbor visitor guest owner \
         tenant landlord apartment property mortgage permit license regulation rule standard guideline procedure \
         requirement exception complaint apology promise agreement clause signature certificate password identity \
         profile setting button menu folder attachment calendar reminder notification subscription membership \
         reward coupon basket store shop restaurant recipe ingredient meal vegetable bottle plate blanket jacket \
         shoe uniform tool hammer ladder pump valve pipe tank filter turbine generator panel meter symptom \
         treatment vaccine clinic nurse surgeon injury muscle exercise player coach match league stadium victory \
         trophy audience speaker journalist newspaper magazine headline campaign brand competitor industry economy \
         trend shortage surplus delivery route vessel captain sailor pilot truck train bicycle map compass distance \
         boundary surface layer structure component interface protocol algorithm compiler processor module template \
         framework platform application transaction statement audit inspection assessment outcome consequence \
         assumption principle concept tradition culture community volunteer charity donation grant scholarship \
         workshop conference presentation conversation suggestion instruction",
    )
});

pub static VERBS: List = List::new(|| {
    list(
        "use need ask check want help provide include follow review create change open return explain describe \
         receive require support offer expect consider allow report request answer compare confirm approve reject \
         accept deliver collect complete prepare present produce improve reduce increase measure record remove \
         replace repair restore protect prevent mention notice observe discover examine inspect test verify \
         validate evaluate estimate calculate count list sort arrange organize manage handle operate maintain \
         install configure connect attach combine divide separate share publish print copy save load store move \
         carry push pull lift lower raise cover fill empty clean wash paint design develop launch start finish \
         close end continue delay postpone schedule invite visit join call contact inform warn remind advise \
         recommend suggest propose discuss debate question challenge defend attack blame praise thank welcome greet \
         encourage persuade convince satisfy surprise worry annoy confuse interest impress inspire guide direct \
         train educate employ hire promote reward charge refund purchase order borrow owe earn waste invest finance \
         insure value price import export pack unlock lock seal sign stamp label mark name define identify \
         recognize remember imagine believe doubt trust respect admire enjoy like love hate fear avoid ignore miss \
         reach cross enter approach pass touch watch search explore study learn practice translate summarize quote \
         edit revise correct update upgrade extend expand limit restrict block filter select pick gather assemble \
         construct destroy damage rescue recover treat cure heal serve cook bake taste plant harvest water heat \
         cool melt mix pour weigh balance adjust align rotate shift switch convert transform generate simulate \
         predict analyze monitor track trace detect resolve solve simplify clarify justify modify notify announce \
         declare claim deny reveal display demonstrate illustrate indicate represent contain involve affect \
         influence determine establish enable disable authorize assign allocate distribute process retrieve archive \
         encrypt compress",
    )
});

pub static ADJECTIVES: List = List::new(|| {
    list(
        "new clear recent important different general specific current final usual normal careful quick slow strong \
         weak direct exact correct proper formal informal personal private local global national annual regular \
         frequent rare sudden gradual immediate constant permanent temporary original natural typical unusual \
         strange curious serious severe mild gentle simple reliable reasonable comfortable suitable possible \
         probable considerable remarkable flexible visible sensible responsible easy heavy happy busy steady noisy \
         hungry angry lucky tidy basic automatic dramatic realistic systematic economic historic polite rude honest \
         fair brave calm quiet loud bright dark warm cold deep wide narrow broad brief short sharp smooth rough \
         soft firm loose tight cheap expensive rich poor generous modest proud eager patient anxious nervous \
         confident cautious precise accurate approximate complete partial separate independent consistent efficient \
         effective active passive creative positive negative relative absolute obvious evident apparent certain \
         definite secure safe dangerous harmless useful useless helpful powerful peaceful successful thoughtful \
         beautiful wonderful awkward elegant plain fresh pure strict legal official professional technical \
         practical logical physical mental social political financial commercial digital manual internal external \
         central critical essential additional optional equal similar unique distinct familiar popular famous \
         secret urgent relevant sufficient adequate excessive substantial significant slight vast extreme moderate \
         thorough deliberate accidental voluntary",
    )
});

pub static DETERMINERS: List =
    List::new(|| list("the this each that our your their every one another its any his her no"));

pub static PLURAL_DETERMINERS: List =
    List::new(|| list("the these some all many our their those several most two few other three both"));

pub static PREPOSITIONS: List =
    List::new(|| list("of in for to with on from at by about after before without under between during against near"));

pub static CONJUNCTIONS: List =
    List::new(|| list("and but because so while although if when unless since until whereas"));

pub static MODALS: List =
    List::new(|| list("will can should may must would could might cannot won't didn't doesn't shouldn't"));

pub static OPENERS: List =
    List::new(|| list("however then today also meanwhile first instead yesterday therefore otherwise sometimes later"));

/// Names are made of these, so that the text has rare words, which a tokenizer must split.
pub static SYLLABLES: List = List::new(|| {
    list(
        "al an ar bel bor ca dan del do el en fa gar ha is jo ka kel la len lo ma mir na nor o pa ra ren ri sa sel \
         son ta ton u va vik wen ya zu",
    )
});

/// The plural of a noun, or the third person of a verb.
pub fn with_s(word: &str) -> String {
    match stem_before_y(word) {
        Some(stem) => format!("{stem}ies"),
        None if ["s", "x", "z", "ch", "sh"].iter().any(|end| word.ends_with(end)) => format!("{word}es"),
        None => format!("{word}s"),
    }
}

pub fn with_ed(verb: &str) -> String {
    stem_before_y(verb).map_or_else(|| format!("{}ed", verb.trim_end_matches('e')), |stem| format!("{stem}ied"))
}

pub fn with_ing(verb: &str) -> String {
    format!("{}ing", verb.trim_end_matches('e'))
}

pub fn with_ly(adjective: &str) -> String {
    match stem_before_y(adjective) {
        Some(stem) => format!("{stem}ily"),
        None if adjective.ends_with("le") => format!("{}y", adjective.trim_end_matches('e')),
        None if adjective.ends_with("ic") => format!("{adjective}ally"),
        None => format!("{adjective}ly"),
    }
}

pub fn capitalized(text: &str) -> String {
    let mut text = text.to_owned();
    if let Some(first) = text.get_mut(..1) {
        first.make_ascii_uppercase();
    }
    text
}

/// Every form of every noun, verb and adjective, once.
pub fn forms() -> Vec<String> {
    let nouns = NOUNS.iter().flat_map(|&noun| [noun.to_owned(), with_s(noun)]);
    let verbs = VERBS.iter().flat_map(|&verb| [verb.to_owned(), with_s(verb), with_ed(verb), with_ing(verb)]);
    let adjectives = ADJECTIVES.iter().flat_map(|&adjective| [adjective.to_owned(), with_ly(adjective)]);
    let mut forms: Vec<String> = nouns.chain(verbs).chain(adjectives).collect();
    forms.sort_unstable();
    forms.dedup();
    forms
}

/// What is left of a word that ends in a consonant and `y`.
fn stem_before_y(word: &str) -> Option<&str> {
    word.strip_suffix('y').filter(|stem| !stem.ends_with(['a', 'e', 'o', 'u']))
}
