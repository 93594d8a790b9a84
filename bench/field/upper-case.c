//; want: Vectorize bytes with a range test.
//; memory: 262144
//; call: %upper(mem, mem+65600, 0)
//; call: %upper(mem, mem+65600, 1)
//; call: %upper(mem, mem+65600, 7)
//; call: %upper(mem, mem+65600, 16)
//; call: %upper(mem, mem+65600, 37)
//; call: %upper(mem, mem+65600, 131)
//; call: %upper(mem+1, mem, 70)
//; bench: %upper(mem, mem+65600, 4000)

void upper(char *out, char *text, long n) {
  for (long i = 0; i < n; i++) {
    char c = text[i];
    out[i] = c >= 'a' && c <= 'z' ? c - 32 : c;
  }
}
