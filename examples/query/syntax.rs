//! The query language.
//!
//! ```text
//! query = ("map" | "sum") expr
//! expr  = term (("+" | "-") term)*
//! term  = atom (("*" | "/") atom)*
//! atom  = NUMBER | "x" | "y" | ("x" | "y") "[" ROWS_AHEAD "]" | "exp" "(" expr ")" | "(" expr ")"
//! ```

/// Bounds the recursion of the parser and of the code generator.
const MAX_TOKENS: usize = 1000;

pub enum Expr {
    Number(f64),
    /// A column's value, some rows after the current one.
    Column {
        index: usize,
        ahead: u16,
    },
    Exp(Box<Expr>),
    Binary(char, Box<Expr>, Box<Expr>),
}

pub enum Query {
    /// Writes a value for each row to the output column.
    Map(Expr),
    /// Adds up a value for each row.
    Sum(Expr),
}

/// The remaining tokens, last first.
struct Parser<'a>(Vec<&'a str>);

pub fn parse(text: &str) -> Result<Query, String> {
    let spaced =
        "+-*/()[]".chars().fold(text.to_owned(), |text, c| text.replace(c, &format!(" {c} ")));
    let mut parser = Parser(spaced.split_whitespace().rev().collect());
    if parser.0.len() > MAX_TOKENS {
        return Err(format!("a query has at most {MAX_TOKENS} tokens"));
    }
    let query = match parser.next() {
        "map" => Query::Map(parser.expr()?),
        "sum" => Query::Sum(parser.expr()?),
        other => return Err(format!("expected map or sum, found {other}")),
    };
    parser.expect("the end")?;
    Ok(query)
}

impl<'a> Parser<'a> {
    fn next(&mut self) -> &'a str {
        self.0.pop().unwrap_or("the end")
    }

    fn take(&mut self, symbols: &str) -> Option<char> {
        self.0.pop_if(|token| symbols.contains(*token))?.chars().next()
    }

    fn expect(&mut self, wanted: &str) -> Result<(), String> {
        match self.next() {
            found if found == wanted => Ok(()),
            found => Err(format!("expected {wanted}, found {found}")),
        }
    }

    fn chain(
        &mut self,
        operators: &str,
        operand: fn(&mut Self) -> Result<Expr, String>,
    ) -> Result<Expr, String> {
        let mut left = operand(self)?;
        while let Some(operator) = self.take(operators) {
            left = Expr::Binary(operator, Box::new(left), Box::new(operand(self)?));
        }
        Ok(left)
    }

    fn expr(&mut self) -> Result<Expr, String> {
        self.chain("+-", |parser| parser.chain("*/", Parser::atom))
    }

    fn atom(&mut self) -> Result<Expr, String> {
        match self.next() {
            name @ ("x" | "y") => {
                let mut ahead = 0;
                if self.take("[").is_some() {
                    ahead = self.next().parse().map_err(|_| "expected 0 to 65535 rows")?;
                    self.expect("]")?;
                }
                Ok(Expr::Column { index: usize::from(name == "y"), ahead })
            }
            "exp" => Ok(Expr::Exp(Box::new(self.atom()?))),
            "(" => {
                let inner = self.expr()?;
                self.expect(")")?;
                Ok(inner)
            }
            word => word
                .parse()
                .map(Expr::Number)
                .map_err(|_| format!("expected a value, found {word}")),
        }
    }
}
