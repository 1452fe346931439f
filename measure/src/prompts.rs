//! Built-in songs to measure a model on. The two sets share none, so that calibration is not judged on what it saw.

use m3_api::{INSTRUMENTAL, Request, speech};

const FOR_EVALUATION: [(&str, &str); 4] = [
    (
        "Indie folk, slow, major key. Warm female vocal over fingerpicked guitar.",
        "[verse]\nPaper boats along the gutter\nCarry what I meant to say\n[chorus]\nLet the rain deliver it",
    ),
    (
        "Synthwave, fast, minor key. Male vocal, gated drums, pulsing bass.",
        "[verse]\nTail lights smear the overpass\nThe radio is all I own\n[chorus]\nDrive until the map runs out",
    ),
    ("Solo piano nocturne, slow, minor key, close and quiet.", INSTRUMENTAL),
    (
        "Mandarin pop, fast, major key. Bright female vocal, strings, hand claps.",
        "[verse]\n清晨的站台有风经过\n你的名字写在车票背面\n[chorus]\n我们去看海",
    ),
];

const FOR_CALIBRATION: [(&str, &str); 16] = [
    (
        "Hard rock, fast, minor key. Raspy male vocal, two distorted guitars.",
        "[verse]\nRust on the ladder, smoke in the yard\nNobody told us the easy was hard\n[chorus]\nRing the iron",
    ),
    (
        "Soul ballad, slow, major key. Female lead, organ, gospel choir.",
        "[verse]\nI kept your chair beside the stove\nAll winter long\n[chorus]\nCome in, the door was never locked",
    ),
    ("Orchestral film score, slow, minor key. Low strings, horns, timpani.", INSTRUMENTAL),
    (
        "Hip hop, fast, major key. Male rap, dusty drum break, upright bass.",
        "[verse]\nCorner shop arithmetic, a dollar into three\nEvery stair I ever climbed is paying rent to me",
    ),
    (
        "Bolero, slow, minor key. Male tenor, nylon guitar, maracas.",
        "[verse]\nLa sal de tu ventana\nme sabe a despedida\n[chorus]\nVuelve con la marea",
    ),
    ("House, fast, major key. Piano stabs, four on the floor, no vocal.", INSTRUMENTAL),
    (
        "Chinese folk, slow, major key. Soft female vocal, guzheng, bamboo flute.",
        "[verse]\n石桥下的月亮慢慢走\n灯笼照着旧时的楼\n[chorus]\n等一场春雨",
    ),
    (
        "Jazz quartet, fast, minor key. Smoky female vocal, brushes, tenor saxophone.",
        "[verse]\nTwo spoons and one cold coffee\nThe clock is lying low\n[bridge]\nDeal me in or let me go",
    ),
    (
        "J-pop anime opening, fast, major key. High female vocal, bright synths, slap bass.",
        "[verse]\n朝焼けの坂道を駆けてゆく\nポケットに小さな約束\n[pre-chorus]\nもう迷わない\n[chorus]\n空へ届け",
    ),
    ("Ambient drone, very slow, no pulse. Long pads, field recordings of rain, a distant bell.", INSTRUMENTAL),
    (
        "Metalcore, very fast, minor key. Screamed male vocal, double kick, down-tuned riffs.",
        "[intro]\n[verse]\nAsche im Mund und Salz auf der Haut\nWir haben auf brennendem Boden gebaut\n[chorus]\nSteh auf",
    ),
    (
        "Korean R&B, slow, minor key. Breathy male falsetto, electric piano, finger snaps.",
        "[chorus]\n새벽 두 시 불 꺼진 창가\n네 목소리만 남아 있어\n[verse]\n천천히 걸어가",
    ),
    (
        "Bossa nova, medium tempo, major key. A quiet duet, man and woman, nylon guitar, flute.",
        "[verse]\nA tarde desce a ladeira\nCom um limão na mão\n[bridge]\nFica mais um pouco",
    ),
    ("Bluegrass breakdown, fast, major key. Banjo, fiddle and mandolin trade solos, live in a barn.", INSTRUMENTAL),
    (
        "Afrobeats, medium tempo, major key. Male vocal with a crowd answering, talking drum, shakers.",
        "[verse]\nLe marché ferme à minuit\nMais la rue danse encore\n[chorus]\nViens, viens, le vent tourne",
    ),
    (
        "Hindi film song, medium tempo, minor key. Ornamented female vocal, tabla, sitar, large string section.",
        "[verse]\nछत पर बारिश की आहट है\nदिल में तेरी चाहत है\n[chorus]\nलौट के आ जा",
    ),
];

/// A whole song's text, so that calibration sees a long prompt and late positions.
const LONG: (&str, &str) = (
    "Piano pop anthem, medium tempo, major key. It opens with a lone female vocal over felt piano. Drums and bass come in \
     at the first chorus, a guitar takes the solo, and the last chorus has a full choir and strings. Wide, polished mix.",
    "[intro]\n[verse]\nThe ferry leaves at ten past four\nWith half the town asleep\nI packed a coat, a jar of keys\n\
     And nothing I could keep\n[pre-chorus]\nThe harbour lights go one by one\nI count them as they close\n[chorus]\n\
     Carry me over the cold green water\nCarry me out of my name\nI was the lighthouse keeper's daughter\n\
     Now I am minding the flame\n[verse]\nThe city had a thousand doors\nAnd none that knew my hand\n\
     I learned to sleep above the trains\nAnd walk on level land\n[chorus]\nCarry me over the cold green water\n\
     Carry me out of my name\n[solo]\n[bridge]\nAnd if a letter finds you there\nWith salt along the fold\n\
     It only says the lamp is lit\nAnd I am growing old\n[chorus]\nCarry me over the cold green water\n\
     Carry me back to my name\n[outro]",
);

const FOR_SPEECH: [&str; 4] = [
    "The night train reached the coast an hour late, and nobody on it seemed to mind.",
    "Could you read that number back to me? I think it ended in four, seven, two.",
    "Stir in the flour a little at a time, then let the dough rest until it has doubled.",
    "明天上午有小雨，出门的时候记得带一把伞。",
];

fn requests(prompts: &[(&str, &str)], first_seed: u64) -> Vec<Request> {
    let request = |(&(caption, lyrics), seed)| {
        let mut request = Request::new(caption, lyrics);
        request.seed = seed;
        request
    };
    prompts.iter().zip(first_seed..).map(request).collect()
}

pub fn for_evaluation() -> Vec<Request> {
    requests(&FOR_EVALUATION, 0)
}

pub fn for_calibration() -> Vec<Request> {
    requests(&FOR_CALIBRATION, 100)
}

pub fn long_song() -> Request {
    requests(&[LONG], 200).remove(0)
}

pub fn for_speech() -> Vec<speech::Request> {
    let request = |(text, seed)| {
        let mut request = speech::Request::new(text);
        request.seed = seed;
        request
    };
    FOR_SPEECH.into_iter().zip(0..).map(request).collect()
}
