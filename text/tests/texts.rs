//! What is said of plain text, Markdown and HTML.

mod common;

use common::{LAMP, page, said, said_of_file};

#[track_caller]
fn check(read: impl Fn(&str) -> String, cases: &[(&str, &str)]) {
    let wrong = cases.iter().map(|&(text, right)| (text, read(text), right)).filter(|(_, got, right)| got != right);
    let wrong = Vec::from_iter(wrong);
    assert!(wrong.is_empty(), "the text, what was said, and what is right: {wrong:#?}");
}

#[track_caller]
fn check_unchanged(read: impl Fn(&str) -> String, texts: &[&str]) {
    check(read, &Vec::from_iter(texts.iter().map(|&text| (text, text))));
}

/// As the body of a page, which must be the same from a file.
fn as_page(body: &str) -> String {
    let page = page(body);
    assert_eq!(said_of_file(page.as_bytes()).unwrap(), said(&page));
    said(&page)
}

#[test]
fn markdown_loses_its_marks() {
    let cases = [
        ("# One *two*\nA **b** _c_ ~~d~~ `e`.\n\nTwo\n===", "H One two/A b c d e./H Two"),
        ("> Said [so](https://a.example).[^1]\n\n[^1]: A note.", "Said so./A note."),
        ("- a\n  - b\n- [x] c\n\n7. d\n8. e", "a/b/c/7. d/8. e"),
        ("1) a\n\n2) b\n\n   c", "1) a/2) b/c"),
        ("a\n\n* * *\nb\n\n~~~\n*c*\n\n```rust\nd\n```\n~~~sh\ne\n~~~", "a/BREAK/b/BREAK/c/d/e"),
        ("| a | b |\n|---|---|\n| 1 | 2 |", "a, b/1, 2"),
        ("---\ntitle: A\ntags:\n  - b\n---\nc &amp; d", "c & d"),
        ("<!-- draft -->\n\n<p align=\"center\">a<br>b</p>\n\n<i>c</i>d", "a b/cd"),
        ("See [it][1].\n\n[1]: https://a.example", "See it."),
        ("\tShe *ran*.", "She ran."),
        ("a\n\n~~~*~~~\n\n*b*\n\n~~~ Two ~~~\n\n*c*\n\n*\n\nd", "a/BREAK/b/BREAK/Two/c/BREAK/d"),
        (
            "# One {#one}\n他说**“你好”**了, **hello **there.[^3]\n\n> [!NOTE]\n> b",
            "H One/他说“你好”了, hello there./b",
        ),
        ("a\n\n#\n\n1984.", "a/BREAK/1984."),
        ("<svg viewBox='0 0 1 1'><path d='M0'/></svg><whisper>a</whisper>", "<whisper>a</whisper>"),
        ("<h2 id=a>One</h2>\n<section><p>Two</p></section>", "H One/Two"),
    ];
    check(said, &cases);
}

#[test]
fn plain_text_keeps_its_words() {
    let texts = [
        "2*3*4 is 24, and 2 * 3 is 6.",
        "1984. It was cold.",
        "[Ann]: Hello",
        "[Ann]: ...maybe.\n[Ann] Yes.\n[Ann](whispering) Go.",
        "[Tom]: <sighs>\n[Tom] No.",
        "[7] Over here.",
        "s**t and d**n",
        "[Ann] <sighs> If a <b and c> d, #1 is snake_case_name.",
        "<|prosody:speed_very_slow|>One\ntwo <|prosody:long_pause|>",
        "AT&T and R&D;  two spaces",
    ];
    check_unchanged(said, &texts);
}

#[test]
fn a_bare_bracket_loses_no_words() {
    let anywhere = [
        "If i <b or j = 3 and k> 0, stop.",
        "So x <p then y=2 but z> 4.",
        "While a <s and b isn't > c.",
        "Then n <b if k = \"two\" and m> 1.",
        "Keep n <a max=2 and m> 1 holds.",
        "So x <p min=2 or y> 4.",
        "1 < 2, x<y, and I <3 it",
        "Write to <ann at home> or <sighs> wait.",
        "An arrow <!-- points here, and <? asks, and </ ends.",
        "A <style> element, and a <script> too, must be closed.",
        "<|style:whispering|>Hush <|sfx:sigh|> now.",
    ];
    check_unchanged(said, &anywhere);
    check_unchanged(as_page, &anywhere);
    check_unchanged(said, &["Dear <title>, of <address>, take a Vec<U>.", "<style>\nis how it begins."]);
    check(said, &[("Open <style>, and close with `</style>` soon.", "Open <style>, and close with </style> soon.")]);
    check_unchanged(said, &["Keep n <a max=2> 1.", "Keep n <a key=\"two\" and m> 1."]);
    let cases = [
        ("Keep n <a max=2 and m> 1, as [it](#b) says.", "Keep n <a max=2 and m> 1, as it says."),
        ("<b foo=1 bar=2>One</b> <font face=Times New Roman>two <img alt=a lamp>", "One two"),
    ];
    check(said, &cases);
    check(as_page, &[("<p>If x <y and so on</p><p class='b'>then</p>", "If x <y and so on/then")]);
}

#[test]
fn front_matter_is_silent_and_a_story_after_a_rule_is_not() {
    let cases = [
        ("---\n# Mine\nTitle: A\n...\nb", "b"),
        ("--- \nAUTHOR: Ann\nDate created: 2020\n\nCover-Image: a.png\n---  \nb", "b"),
        ("---\n\"title\": A\ntags: [\n  a,\n]\nabstract: |\n  Long.\n---\nb", "b"),
        ("+++\ntitle = \"A\"\n[extra]\nb = 1\n+++\nb", "b"),
        ("---\ntitle: A\n---", ""),
        ("---\nShe left: alone.\n\n---\nThen", "BREAK/She left: alone./BREAK/Then"),
        ("---\nAnn: Go.\nTom: No.\n\n---\nThen", "BREAK/Ann: Go.\nTom: No./BREAK/Then"),
        ("---\nAnn: Hello\nbob: hi there\n\n---", "BREAK/Ann: Hello\nbob: hi there/BREAK"),
        ("---\nann: Hello\nbob: hi there\n---", "BREAK/H ann: Hello\nbob: hi there"),
        ("---\nlayout: post\nmood: calm\n---\nb", "b"),
        ("---\nsidebar_position: 2\n---\nb", "b"),
        ("+++\nShe left.\n+++", "+++\nShe left.\n+++"),
    ];
    check(said, &cases);
}

#[test]
fn styles_and_scripts_are_silent_and_entities_are_decoded() {
    let cases = [
        ("<STYLE media=print>\na > b { c: d }\n\ni { e: f }\n</STYLE>\nOne", "One"),
        ("One <script>if (a<b) say('<p>no</p> <!--')</script>two <!-- c -->", "One two"),
        ("<script src='a.js'/>One<noscript>Turn it on</noscript>", "One"),
        ("<div>Tom&rsquo;s &#x43;af&#233;&nbsp;&amp;amp; co&shy;op &lt;i&gt;</div>", "Tom’s Café &amp; coop <i>"),
        ("<div hidden><div>a</div>b</div><p>c<span style='display: none'>d</span></p>", "c"),
        ("<p><ruby>雨<rp>(</rp><rt>あめ</rt><rp>)</rp></ruby>です</p>", "雨です"),
    ];
    check(said, &cases);
    check(as_page, &cases);
}

#[test]
fn html_gives_its_headings_paragraphs_and_lists() {
    let cases = [
        (
            "<h2>I.<br>The\n  <i>Lamp</i></h3>\n<p>One\n two<p>Three<br/>\nfour<hr>Five",
            "H I.\nThe Lamp/One two/Three\nfour/BREAK/Five",
        ),
        ("<pre>a    <sup><br></sup>b</pre>", "a\nb"),
        ("<br>One<br>\n<br>Two<br><br><br>Three", "One/Two/Three"),
        ("<h1><div>One</div><div>Two</div></h1><h1><img alt=Three src=a></h1>", "H One\nTwo/H Three"),
        ("<ol start=3><li><p>a</p><li value=9>b<ul><li>c</ul><li>d</ol>", "3. a/9. b/c/10. d"),
        ("<table><tr>\n<th>a\n<th>b<tr><td>1</td> <td>2</td></table>", "a, b/1, 2"),
        ("<nav><a href=a>Home</a></nav><p hidden>a<p>b<pre>c\nd</pre>", "b/c\nd"),
        ("<p><![CDATA[a > b]]> <o:p></o:p><my-card wide class='a>b'>c</my-card>", "a > b c"),
        (
            "<p>101<sub>2</sub>, H<sub>2</sub>O, <math><mn>1</mn><mn>2</mn><annotation>x</annotation></math>",
            "101 2, H2O, 1 2",
        ),
        ("<p># 1 *is* [not](Markdown) &lt;b&gt;here&lt;/b&gt;", "# 1 *is* [not](Markdown) <b>here</b>"),
    ];
    check(as_page, &cases);
    let xhtml = "\u{feff}<?xml version='1.0'?><!-- a --><!DOCTYPE html [<!ENTITY b 'c'>]><html><title/><p>One\ntwo</p>";
    let utf16 = Vec::from_iter(xhtml.encode_utf16().flat_map(u16::to_be_bytes));
    assert_eq!(said_of_file(&utf16).unwrap(), "One two");
}

#[test]
fn no_footnote_mark_is_said_or_joins_a_number() {
    let anywhere = [
        "[3]",
        "[12]",
        "[Pg 12]",
        " [Pg xii]",
        "ᵃ",
        "①",
        "❷❸",
        "[1][2]",
        "[4, 5]",
        "[A]",
        "[b]",
        "[*]",
        "[note 2]",
        "[^long-name]",
        "{3}",
        "(3)",
        "^3",
        "³",
        "¹²",
        "⁽⁴⁾",
        "*",
        "†",
        "‡‡",
        "<sup>2</sup>",
        "<SUP>2, 3</SUP>",
        "<sup>2</sup><sup>,</sup><sup>3</sup>",
        "<sup>[a]</sup>",
        "<sup>b</sup>",
        "<sup>iv</sup>",
        "<sup>*</sup>",
        "<sup>4a</sup>",
        "<sup>note 4</sup>",
        "<sup><a href='#x'>2</a></sup>",
        "<a href='notes.html#x'><sup>2</sup></a>",
        "<a href='#x'>2</a>",
        "<a epub:type='noteref' href='#x'>(c)</a>",
        "<a href='#_ftn1'><span>[1]</span></a>",
        "<span style='vertical-align:super'>2</span>",
        "<sup class='reference'><a href='#cite'><span>[</span>2<span>]</span></a></sup>",
        "<span class='pagenum'>[Pg 12]</span>",
        "<span role='doc-pagebreak'>12</span>",
    ];
    let in_markdown = ["^2^", "[2](#x)", "[[2]](#x)", "[^a]", "[9]"];
    for mark in anywhere.iter().chain(&in_markdown) {
        for (before, after) in [("It was lit in 1902", " and shone."), ("It was lit.", " It shone."), ("In 1902", ".")]
        {
            let text = [before, mark, after].concat();
            let with_notes = format!("{text}\n\n[9]: https://a.example\n\n[^a]:");
            assert_eq!(said(&with_notes), [before, after].concat(), "{text}");
            if anywhere.contains(mark) {
                assert_eq!(as_page(&text), [before, after].concat(), "{text}");
            }
        }
    }
    let cases = [
        (
            "In 1902<sup>1</sup>40 came, as<a href='#fn2'>2</a>told, in 1903[3]50",
            "In 1902 40 came, as told, in 1903 50",
        ),
        ("The keeper's[1] lamp, 灯台[2]です", "The keeper's lamp, 灯台です"),
        ("[1] Or later.\n[2]: Or never.\n\n[Footnote 3: Or so.]", "Or later.\nOr never./Or so."),
        ("In 1902<span class=c5>1</span>, <b>19</b><b>03</b><small>2</small>, 1910<i>s</i>", "In 1902, 1903, 1910s"),
        ("Lit^[Or so.] then", "Lit (Or so.) then"),
        ("It was lit. [12] It shone. [13]", "It was lit. It shone."),
        ("[Footnote 1: a note with [brackets] in it]", "a note with [brackets] in it"),
        ("Lit [Footnote 1: Or[2] so [he [Tom] says], of `a]`.] then", "Lit (Or so [he [Tom] says], of a].) then"),
        ("Lit^[Or so", "Lit (Or so)"),
        ("<a href='#fnref1'>1</a>. Or so <a href='#fnref1'>↩</a>", "Or so"),
        ("Of 523<sup>2</sup> men, 16<sup>1</sup> came", "Of 523 men, 16 came"),
        ("<ol class='footnotes'><li>Or so. <a href='#r'>↩︎</a></li></ol>", "Or so."),
    ];
    check(said, &cases);
}

#[test]
fn what_only_resembles_a_mark_is_said() {
    let cases = [
        (
            "The 21<sup>st</sup>, the 2<sup>e</sup>, the XIX<sup>e</sup>, M<sup>me</sup>, 4^th^",
            "The 21st, the 2e, the XIXe, Mme, 4th",
        ),
        (
            "10<sup>6</sup>, 10<sup>-3</sup>, x<sup>2</sup>, 5 km<sup>2</sup>, (a+b)<sup>2</sup>",
            "10⁶, 10⁻³, x², 5 km², (a+b)²",
        ),
        (
            "<a href='#fn1'>The old tower</a>, in part <a href='#p2'>2</a>, 第<a href='#c'>3</a>章",
            "The old tower, in part 2, 第3章",
        ),
        ("In 1902<span>, 10<sup>6</sup> of <a href='#x'>the 2<sup>e</sup></a></span>", "In 1902, 10⁶ of the 2e"),
        ("16<sup>2</sup> is 256, 25<sup>3</sup> more, 256<sup>2</sup> is 65536", "16² is 256, 25³ more, 256² is 65536"),
        (
            "Go to page <a href='#note5'>5</a>. See <a href='#fn1'>note 3</a> for it, or ([b](#fn2)), or p. [6](#fn6).",
            "Go to page 5. See note 3 for it, or (b), or p. 6.",
        ),
        ("[Note 3](#fn3) has it, as has <a href='#b'>[a]</a>.", "Note 3 has it, as has [a]."),
        ("Call `items[1]` on `char* p`", "Call items[1] on char* p"),
    ];
    check(said, &cases);
    check(as_page, &[("<code>items[1]</code>", "items[1]")]);
    let texts = [
        "12² = 144, Ca²⁺, ¹⁴C and ¹/₂, for $19⁹⁹",
        "In [1902], \"[t]he lamp[s]\" held a[1] of [1, 2].",
        "See items [1] and [2]. Use arr[1]",
        "[3] shows it, as do\n[4], {5} and ([6]). [7] does not, so see [note 2].",
        "Set my_list[1] to m[1][2], and total[3] = 4.",
        "The 19ᵗʰ, the 2ᵉ, Mᵐᵉ, xⁿ and tʰin",
        "① Trim it. Take:② oil, and ③ a wick.",
        "Section 5(1) has (2) and 2^8.",
        "C* and 100*(a+b), by Bach († 1750)",
    ];
    check_unchanged(said, &texts);
}

#[test]
fn a_silent_element_that_is_never_closed_hides_nothing() {
    let cases = [
        ("<nav><a href=a>Home</a><h1>One</h1><p>Two", "Home/H One/Two"),
        ("<div><nav><p>One</p><nav>Home</nav><p>Two</div>", "One/Two"),
        ("<template><p>One<div hidden><p>Two<span hidden>no</span>", "One/Two"),
        ("<p><ruby>雨<rt>あめ</ruby>です<p hidden>no", "雨です"),
    ];
    check(as_page, &cases);
}

#[test]
fn a_short_number_in_any_element_joins_no_other() {
    let cases = [
        ("523<span class='calibre7'>1</span> men, in 1874.<span class='calibre7'>2</span>", "523 men, in 1874."),
        ("52<span class='fn'>1</span> men, at the mill.<span class='fn'>2</span>", "52 men, at the mill."),
        ("“In 2150.”<b><i>112</i></b> Or 523<b>1</b><b>40 more</b>", "“In 2150.” Or 523 40 more"),
        ("5<span>2</span>, 52<span>1</span> and 120<span>500</span>", "5 2, 52 1 and 120 500"),
        ("<p><span>1</span>874 came</p><p><span>1</span><span>875</span> went</p>", "1874 came/1875 went"),
        ("In 19<span>14 it was</span> 10<span><sup>6</sup></span>", "In 1914 it was 10⁶"),
        (
            "<style>.a { top: 0 } @media all { span.b, .c { vertical-align: super } }</style>\n\
            <p>The mill<span class='x b'>1</span> of 5 m<i class=c>2</i>, B<span class=a>2</span></p>",
            "The mill of 5 m², B2",
        ),
    ];
    check(said, &cases);
    check(as_page, &cases);
}

#[test]
fn a_page_is_read_in_the_charset_that_it_declares() {
    for (file, right) in [
        (&b"<html><meta charset=windows-1252><p>\x93Caf\xe9\x94"[..], "“Café”"),
        (b"<?xml version='1.0' encoding='ISO-8859-1'?><html><p>Caf\xe9", "Café"),
        (b"<html><meta http-equiv=Content-Type content='text/html; charset=gb2312'><p>\xb5\xc6", "灯"),
        ("\u{feff}<html><meta charset=windows-1252><p>Café".as_bytes(), "Café"),
        ("<html><meta charset=windows-1252><p>Café".as_bytes(), "Café"),
        ("Café: `<meta charset=latin1>`".as_bytes(), "Café: <meta charset=latin1>"),
    ] {
        assert_eq!(said_of_file(file).unwrap(), right);
    }
    let refusal = said_of_file(b"<html><meta charset=shift_jis><p>\x81").unwrap_err();
    assert!(refusal.to_string().contains("not in Shift_JIS"), "{refusal}");
}

#[test]
fn a_project_gutenberg_text_gives_only_the_book() {
    for (start, end) in [
        (
            "*** START OF THIS PROJECT GUTENBERG EBOOK THE LAMP ***",
            "*** END OF THIS PROJECT GUTENBERG EBOOK THE LAMP ***",
        ),
        ("***START OF THE PROJECT GUTENBERG EBOOK THE\nLAMP***", "***END OF THE PROJECT GUTENBERG EBOOK THE\nLAMP***"),
        ("*END*THE SMALL PRINT! FOR PUBLIC DOMAIN ETEXTS*END*", "End of Project Gutenberg Etext of The Lamp"),
        (
            "*** START OF THE PROJECT GUTENBERG EBOOK 12 ***\n\nProduced by Ann",
            "End of Project Gutenberg's The Lamp\n\n*** END OF THE PROJECT GUTENBERG EBOOK 12 ***",
        ),
    ] {
        let text =
            format!("Terms.\n\nTitle: The Lamp\n{start}\n\nIt shone.\n{end}\nLicence.\n\n* * *\n\nMore of it.\n\n");
        assert_eq!(said(&text), "It shone.", "{text}");
        assert_eq!(said(&text.repeat(2)), "It shone./It shone.", "{text}");
        assert_eq!(said(&text[text.find("It shone").unwrap()..]), "It shone.", "{text}");
        assert_eq!(as_page(&format!("<pre>{}</pre>", text.replace("\n\n", "</pre><pre>"))), "It shone.", "{text}");
    }
    check_unchanged(said, &["The start of the Project Gutenberg archive was in 1971."]);
}

#[test]
fn chapter_lines_are_headings() {
    for line in [
        "CHAPTER XIV.",
        "Chapter 12",
        "Chapter Twenty-One",
        "CHAPTER THE FIRST",
        "Chapter 3: The Lamp",
        "CHAPTER 1. Dusk.",
        "Chapter IV — Who Lit It?",
        "CHAPTER II.\nThe Lamp",
        "Chapter III. In which the miller comes back.",
        "Chapter Four: in which we go",
        "Part 2 — how the lamp was lit again.",
        "PART TWO",
        "Book I",
        "Prologue",
        "EPILOGUE: Dawn",
        "IV.",
        "CHAPTER 9. In Which the Keeper Climbs the Stairs, and Has a Talk\nwith the Lamp.",
        "Kapitel 2",
        "Chapitre premier",
        "Глава 5",
        "第三章 灯台",
        "第12回",
    ] {
        assert_eq!(said(&format!("One.\n\n{line}\n\nTwo.")), format!("One./H {line}/Two."));
    }
    let cases = [
        (
            "One.\nChapter 2\nIt was dark.\nChapter 3\nIt was day.",
            "One./H Chapter 2/It was dark./H Chapter 3/It was day.",
        ),
        ("Chapter 1\n\nChapter 2\n\nChapter 1\n\nOne.", "Chapter 1/Chapter 2/H Chapter 1/One."),
        ("Chapter 1\n\nOne.\n\nChapter 2\nTwo.\n\nChapter 3", "H Chapter 1/One./H Chapter 2/Two./H Chapter 3"),
        (
            "Chapter 1. He goes up to the lamp.\n\nOne.\n\nChapter 2. He comes down from it again.\n\nTwo.",
            "H Chapter 1. He goes up to the lamp./One./H Chapter 2. He comes down from it again./Two.",
        ),
        ("PART I\n\n**Chapter 1**\n\nOne.", "H PART I/H Chapter 1/One."),
        (
            "Chapter 1 Dusk\nChapter 2 Dawn\n\nChapter 1 Dusk\n\nOne.",
            "Chapter 1 Dusk\nChapter 2 Dawn/H Chapter 1 Dusk/One.",
        ),
    ];
    check(said, &cases);
    check(as_page, &[("<p class=c><b>Chapter 1</b></p><p>One.</p>", "H Chapter 1/One.")]);
    let texts = [
        "Chapter 3 was the hardest",
        "Chapter 11. That was all they had left.",
        "It is told in\nChapter 3.\nRead it.",
        "Part One Of It Was\nlost at sea.",
        "Chapter 3—the hardest—came next.",
        "He read on.\nChapter Four: in which we go\nHe shut it.",
        "Book a table",
        "Book I Love, she called it, and smiled.",
        "Introduction of the lamp took years",
        "第三章写的是灯台。",
    ];
    check_unchanged(said, &texts);
}

/// `pandoc lamp.md --standalone --toc --css lamp.css`
#[test]
fn a_page_that_pandoc_wrote_is_read() {
    let rest = "/H Dawn/<|emotion:awe|>The keeper slept./BREAK/Or a year later./Until noon.";
    assert_eq!(said_of_file(include_bytes!("samples/lamp.html")).unwrap(), [LAMP, rest].concat());
}
